//! Reads certificates and keys. No error quotes the text, which may be a key.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{Pem, Source};
use crate::error::{Error, ErrorExt, ErrorKind};

/// A system's whole bundle of roots has about 200 KiB.
const LARGEST_FILE: u64 = 4 << 20;
const DAMAGED: &str = "its PEM is damaged or cut short";

impl Pem {
    pub(super) fn certificates(&self, role: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
        match CertificateDer::pem_slice_iter(self.read(role)?.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if certificates.is_empty() => Err(self.unusable(role, "it has no BEGIN CERTIFICATE")),
            certificates => certificates.map_err(|_| self.unusable(role, DAMAGED)),
        }
    }

    pub(super) fn key(&self) -> Result<PrivateKeyDer<'static>, Error> {
        let role = "client key";
        let text = self.read(role)?;
        if text.contains("BEGIN ENCRYPTED") || text.contains("4,ENCRYPTED") {
            return Err(self.unusable(role, "it is encrypted; decrypt it with `openssl pkey`"));
        }
        PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
            pem::Error::NoItemsFound => self.unusable(role, "it has no BEGIN PRIVATE KEY"),
            _ => self.unusable(role, DAMAGED),
        })
    }

    pub(super) fn unusable(&self, role: &str, why: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Misconfigured, format!("the {role} ({self:?}) cannot be used: {why}"))
    }

    /// Takes the text of a pipe, such as a shell's `<(...)`, which cannot be read again.
    pub(super) fn keep_if_pipe(&mut self, role: &str) -> Result<(), Error> {
        if matches!(&self.0, Source::File(path) if path.exists() && !path.is_file() && !path.is_dir()) {
            *self = Self::text(self.read(role)?);
        }
        Ok(())
    }

    pub(super) fn read(&self, role: &str) -> Result<String, Error> {
        match &self.0 {
            Source::Text(text) => Ok(restore_lines(text.expose())),
            Source::File(path) if path.is_dir() => self.read_directory(path, role),
            Source::File(path) => self.read_file(path, role),
        }
    }

    /// Like OpenSSL, it takes only files with names such as `9d66eef0.0`, and not whatever else lies there.
    fn read_directory(&self, directory: &Path, role: &str) -> Result<String, Error> {
        let is_hash = |stem: &str| stem.len() == 8 && stem.bytes().all(|digit| digit.is_ascii_hexdigit());
        let is_linked =
            |name: &str| name.split_once('.').is_some_and(|(stem, n)| is_hash(stem) && n.parse::<u32>().is_ok());
        let entries = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut entries = entries.map_err(|error| self.unusable(role, &error).with_source(error))?;
        // A link outlasts the certificate that was removed.
        entries.retain(|entry| entry.file_name().to_str().is_some_and(is_linked) && entry.path().exists());
        if entries.is_empty() {
            return Err(self.unusable(role, "it is a directory without the links that `openssl rehash` makes"));
        }
        entries.iter().map(|entry| self.read_file(&entry.path(), role)).collect()
    }

    fn read_file(&self, path: &Path, role: &str) -> Result<String, Error> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
        if read.map_err(|error| self.unusable(role, &error).with_source(error))? as u64 > LARGEST_FILE {
            return Err(self.unusable(role, "it is larger than 4 MiB"));
        }
        match String::from_utf8_lossy(&bytes) {
            text if text.contains("-----BEGIN ") => Ok(restore_lines(&text)),
            _ => Err(self.unusable(role, "it is not PEM; convert JKS, PKCS #12 or DER with keytool and openssl")),
        }
    }
}

/// Puts each marker and each run of base64 on a line of its own, whatever stood between them.
fn restore_lines(text: &str) -> String {
    let restore = |piece: &str| match piece.starts_with("BEGIN ") || piece.starts_with("END ") {
        true => format!("\n-----{piece}-----\n"),
        false => piece.split_whitespace().collect::<Vec<_>>().join("\n"),
    };
    text.replace("\\r", " ").replace("\\n", " ").split("-----").map(restore).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(unix)]
    #[test]
    fn a_pipe_is_read_once_and_kept() {
        use std::io::Write;
        use std::os::fd::AsRawFd;

        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----\n").unwrap();
        drop(writer);
        let mut pem = Pem::file(format!("/dev/fd/{}", reader.as_raw_fd()));
        pem.keep_if_pipe("CA").unwrap();
        for _ in 0..2 {
            assert_eq!(pem.certificates("CA").unwrap(), [CertificateDer::from(vec![1, 2, 3])]);
        }
    }

    #[test]
    fn line_breaks_may_have_become_anything() {
        for gap in ["\n", "\r\n", " ", "\\n", "\n\n   ", ""] {
            let one = ["-----BEGIN CERTIFICATE-----", "AQID", "BAUG", "-----END CERTIFICATE-----", ""].join(gap);
            let certificates = Pem::text(format!("\u{feff}subject=x\n{one}{one}")).certificates("CA").unwrap();
            assert_eq!(certificates, vec![CertificateDer::from(vec![1, 2, 3, 4, 5, 6]); 2], "{gap:?}");
        }
    }
}
