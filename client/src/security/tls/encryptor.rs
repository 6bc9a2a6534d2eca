//! TLS on rustls.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};
use sha2::{Digest, Sha256};
use tokio_rustls::TlsConnector;

use super::verifier::Verifier;
use super::{Tls, explain};
use crate::address::Address;
use crate::environment::Transport;
use crate::error::{Error, ErrorExt, ErrorKind};

#[derive(Clone)]
pub(crate) struct Encryptor {
    tls: Arc<Tls>,
    loaded: Arc<Mutex<Loaded>>,
}

struct Loaded {
    connector: TlsConnector,
    /// Of the certificates and the key, just before `connector` was made from them.
    digest: [u8; 32],
}

impl Loaded {
    fn new(tls: &Tls) -> Result<Self, Error> {
        let digest = tls.digest();
        Ok(Self { connector: Arc::new(tls.config(tls.roots()?)?).into(), digest })
    }
}

impl Encryptor {
    pub fn new(tls: &Tls) -> Result<Self, Error> {
        let tls = tls.repeatable()?;
        Ok(Self { loaded: Arc::new(Mutex::new(Loaded::new(&tls)?)), tls: Arc::new(tls) })
    }

    /// While the files cannot be used, as halfway through a renewal, the last that could stay in use.
    fn connector(&self) -> TlsConnector {
        let mut loaded = self.loaded.lock();
        if loaded.digest != self.tls.digest() {
            match Loaded::new(&self.tls) {
                Ok(renewed) => {
                    tracing::info!("TLS files have changed, and new connections use them");
                    *loaded = renewed;
                }
                Err(error) => tracing::warn!(%error, "TLS files have changed, but the earlier ones stay in use"),
            }
        }
        loaded.connector.clone()
    }

    /// The caller sets the time limit.
    pub async fn encrypt(&self, address: &Address, stream: Box<dyn Transport>) -> Result<Box<dyn Transport>, Error> {
        let name = ServerName::try_from(address.host().to_owned())
            .map_err(|_| Error::new(ErrorKind::Misconfigured, "no certificate can be valid for such a host name"))?;
        let broken = |error| {
            Error::new(ErrorKind::Unavailable, format!("the TLS handshake broke off: {error}")).with_source(error)
        };
        match Box::pin(self.connector().connect(name, stream)).await {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) => Err(explain(&error).unwrap_or_else(|| broken(error))),
        }
    }
}

impl fmt::Debug for Encryptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encryptor").finish_non_exhaustive()
    }
}

impl Tls {
    /// A copy whose certificates and key can be read any number of times.
    pub(crate) fn repeatable(&self) -> Result<Self, Error> {
        let mut tls = self.clone();
        tls.ca.iter_mut().try_for_each(|ca| ca.keep_if_pipe("CA"))?;
        if let Some((chain, key)) = &mut tls.client_certificate {
            chain.keep_if_pipe("client certificate")?;
            key.keep_if_pipe("client key")?;
        }
        Ok(tls)
    }

    /// Of the content, since a renewal may keep a file's size and time.
    fn digest(&self) -> [u8; 32] {
        let own = self.client_certificate.iter().flat_map(|(chain, key)| [chain, key]);
        let texts = self.ca.iter().chain(own).map(|pem| pem.read("file").unwrap_or_default());
        texts.fold(Sha256::new(), Digest::chain_update).finalize().into()
    }

    pub(crate) fn roots(&self) -> Result<RootCertStore, Error> {
        let mut roots = RootCertStore::empty();
        if let Some(ca) = &self.ca {
            for certificate in ca.certificates("CA")? {
                roots.add(certificate).map_err(|_| ca.unusable("CA", "a certificate in it is malformed"))?;
            }
            return Ok(roots);
        }
        let system = rustls_native_certs::load_native_certs();
        roots.add_parsable_certificates(system.certs);
        if roots.is_empty() {
            let why = system.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
            let message = format!("the system has no root certificates{why}; install ca-certificates, or give a CA");
            return Err(Error::new(ErrorKind::Misconfigured, message));
        }
        Ok(roots)
    }

    pub(crate) fn config(&self, roots: RootCertStore) -> Result<ClientConfig, Error> {
        // Named, because the process-wide default is ambiguous once another crate brings a second provider.
        let provider = Arc::new(aws_lc_rs::default_provider());
        let algorithms = provider.signature_verification_algorithms;
        let keys = provider.key_provider;
        let trusted = self.ca.as_ref().map(|ca| ca.certificates("CA")).transpose()?.unwrap_or_default();
        let verifier = Verifier { roots, trusted, algorithms, checks_host_name: !self.ignores_host_name };
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.expect("the default provider has the default versions");
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let Some((chain, key)) = &self.client_certificate else { return Ok(builder.with_no_client_auth()) };
        let role = "client certificate";
        let certificates = chain.certificates(role)?;
        let signer = keys.load_private_key(key.key()?).map_err(|error| key.unusable("client key", error))?;
        if !is_for(&certificates[0], &*signer).map_err(|_| chain.unusable(role, "it is malformed"))? {
            return Err(chain.unusable(role, format!("it is not for the key ({key:?})")));
        }
        Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(CertifiedKey::new(certificates, signer)))))
    }
}

/// Whether `certificate` is for `key`. Unlike rustls's own check, it also reads X.509 version 1.
fn is_for(certificate: &CertificateDer<'_>, key: &dyn SigningKey) -> Result<bool, rustls::Error> {
    let mut parsed = RootCertStore::empty();
    parsed.add(certificate.clone())?;
    // An anchor has the same bytes, less their outer tag and length.
    Ok(key.public_key().is_none_or(|public| public.ends_with(&parsed.roots[0].subject_public_key_info)))
}
