//! The keys of TLS.

use super::{Properties, Property, given, property};
use crate::error::Error;
use crate::security::tls::{Pem, Tls};

/// Those that show that TLS is meant.
pub(super) const SETTINGS: &[&str] = &[
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.key",
    "ssl.keystore.location",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
];

pub(super) fn read(properties: &Properties) -> Result<Tls, Error> {
    check_store(properties, "truststore", "export its certificates with `keytool -list -rfc`", "ssl.ca.location")?;
    let convert = "convert it with `keytool -importkeystore` and `openssl pkcs12 -noenc`";
    check_store(properties, "keystore", convert, "ssl.certificate.location and ssl.key.location")?;
    if let Some(versions) = property(properties, "ssl.enabled.protocols")
        && !versions.text().split(',').any(|version| version.trim().eq_ignore_ascii_case("TLSv1.2"))
    {
        return Err(versions.unsupported("TLS 1.2 and 1.3 are always both offered; restrict them on the brokers"));
    }

    let tls = trusting(properties, &["ssl.ca.location", "ssl.truststore.certificates", "ssl.truststore.location"])?;
    let tls = tls.verify_host_name(verifies_host_name(properties)?);
    let chain = ["ssl.certificate.location", "ssl.keystore.certificate.chain", "ssl.keystore.location"];
    let key = ["ssl.key.location", "ssl.keystore.key", "ssl.keystore.location"];
    match (only_one(properties, &chain)?, only_one(properties, &key)?) {
        (Some(chain), Some(key)) => Ok(tls.client_certificate(pem(chain), pem(key))),
        (Some(chain), None) => Err(chain.needs("its key, in ssl.key.location or ssl.keystore.key")),
        (None, Some(key)) => Err(key.needs("its certificate, in ssl.certificate.location or the keystore's chain")),
        (None, None) => Ok(tls),
    }
}

/// Trusts the CA in one of `settings`, or else the system's.
pub(super) fn trusting(properties: &Properties, settings: &[&str]) -> Result<Tls, Error> {
    // "probe" is librdkafka's word for the system's roots.
    let ca = only_one(properties, settings)?.filter(|ca| ca.text() != "probe");
    Ok(ca.map_or_else(Tls::new, |ca| Tls::new().ca(pem(ca))))
}

fn check_store(properties: &Properties, store: &str, convert: &str, instead: &str) -> Result<(), Error> {
    let [location, format] = ["location", "type"].map(|part| property(properties, &format!("ssl.{store}.{part}")));
    let is_pem = format.is_some_and(|format| format.text().eq_ignore_ascii_case("PEM"));
    // A type alone can name a store too, such as a hardware token or the one of Windows.
    let is_file = |format: &&Property| ["JKS", "PKCS12"].iter().any(|name| format.text().eq_ignore_ascii_case(name));
    let Some(unread) = location.or(format.filter(|format| !is_file(format))).filter(|_| !is_pem) else { return Ok(()) };
    Err(unread.unsupported(format_args!(
        "only PEM is read, not JKS or PKCS #12; {convert}, then set ssl.{store}.type=PEM or use {instead}"
    )))
}

fn verifies_host_name(properties: &Properties) -> Result<bool, Error> {
    let Some(algorithm) = properties.0.get("ssl.endpoint.identification.algorithm") else { return Ok(true) };
    // An empty value is Java's way to say none.
    let verifies = !algorithm.text().is_empty() && algorithm.choice(&[("https", true), ("none", false)])?;
    if !verifies {
        algorithm.warn("turns off the check of brokers' host names");
    }
    Ok(verifies)
}

fn only_one<'a>(properties: &'a Properties, settings: &[&str]) -> Result<Option<&'a Property>, Error> {
    let mut found = given(properties).filter(|property| settings.contains(&property.setting()));
    match (found.next(), found.next()) {
        (Some(one), Some(other)) if one.text() != other.text() => Err(one.contradicts(other, "keep one")),
        (one, _) => Ok(one),
    }
}

fn pem(property: &Property) -> Pem {
    if property.key().ends_with(".location") { Pem::file(property.text()) } else { Pem::text(property.text()) }
}
