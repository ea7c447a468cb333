//! TLS settings that follow their PEM files. Each handshake takes the current ones, and open connections go on.

use std::path::Path;
use std::sync::Arc;

use etcd_client::{Certificate, Identity, TlsOptions};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{Accept, Connect, TlsAcceptor, TlsConnector};

use crate::{SetupError, Watched};

const HTTP2: &[u8] = b"h2";

/// A file and the flag that names it.
type Named<'a> = (&'static str, &'a Path);

/// The TLS settings for the router's HTTP and gRPC ports.
pub fn front_tls(cert: &Path, key: &Path) -> Result<Watched<ServerConfig>, SetupError> {
    let files = [("--tls-cert", cert), ("--tls-key", key)];
    let names = files.map(describe);
    Watched::load(files, move |[cert, key]| {
        let identity = identity((&names[0], cert), (&names[1], key))?;
        Ok(server_config(identity, WebPkiClientVerifier::no_client_auth(), &[HTTP2, b"http/1.1"]))
    })
}

/// The TLS settings for etcd's client, whose `own` certificate and key are optional.
pub(crate) fn etcd_tls(ca: &Path, own: Option<(&Path, &Path)>) -> Result<Watched<TlsOptions>, SetupError> {
    let ca = ("--etcd-ca", ca);
    let ca_name = describe(ca);
    let trusting =
        move |pem: &[u8]| roots(&ca_name, pem).map(|_| TlsOptions::new().ca_certificate(Certificate::from_pem(pem)));
    let Some((cert, key)) = own else { return Watched::load([ca], move |[ca]| trusting(ca)) };
    let files = [ca, ("--etcd-cert", cert), ("--etcd-key", key)];
    let names = files.map(describe);
    Watched::load(files, move |[ca, cert, key]| {
        identity((&names[1], cert), (&names[2], key))?;
        Ok(trusting(ca)?.identity(Identity::from_pem(cert, key)))
    })
}

/// Both ends of a connection between components.
#[derive(Clone)]
pub(crate) struct MutualTls {
    ends: Watched<(TlsConnector, TlsAcceptor)>,
    peer_name: ServerName<'static>,
}

impl MutualTls {
    pub fn load(ca: &Path, cert: &Path, key: &Path, peer_name: &str) -> Result<Self, SetupError> {
        let peer_name = ServerName::try_from(peer_name.to_owned())
            .map_err(|error| SetupError::new("--cluster-tls-name", &error))?;
        let files = [("--cluster-ca", ca), ("--cluster-cert", cert), ("--cluster-key", key)];
        let names = files.map(describe);
        let ends = Watched::load(files, move |[ca, cert, key]| {
            let (roots, identity) = (roots(&names[0], ca)?, identity((&names[1], cert), (&names[2], key))?);
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build();
            let verifier = verifier.map_err(|error| format!("{}: {error}", names[0]))?;
            let server = server_config(identity.clone(), verifier, &[HTTP2]);
            Ok((Arc::new(client_config(identity, roots)).into(), Arc::new(server).into()))
        })?;
        Ok(Self { ends, peer_name })
    }

    pub fn connect(&self, socket: TcpStream) -> Connect<TcpStream> {
        self.ends.current().0.connect(self.peer_name.clone(), socket)
    }

    pub fn accept(&self, socket: TcpStream) -> Accept<TcpStream> {
        self.ends.current().1.accept(socket)
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn server_config(
    identity: Arc<SingleCertAndKey>,
    clients: Arc<dyn ClientCertVerifier>,
    protocols: &[&[u8]],
) -> ServerConfig {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("the default provider has the default versions");
    let mut config = builder.with_client_cert_verifier(clients).with_cert_resolver(identity);
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    config
}

fn client_config(identity: Arc<SingleCertAndKey>, roots: Arc<RootCertStore>) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("the default provider has the default versions");
    let mut config = builder.with_root_certificates(roots).with_client_cert_resolver(identity);
    config.alpn_protocols = vec![HTTP2.to_vec()];
    config
}

fn describe((flag, path): Named) -> String {
    format!("{flag} {}", path.display())
}

fn identity((cert_name, cert): (&str, &[u8]), (key_name, key): (&str, &[u8])) -> Result<Arc<SingleCertAndKey>, String> {
    let chain = certificates(cert_name, cert)?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|error| bad_pem(key_name, "private key", &error))?;
    let pair = CertifiedKey::from_der(chain, key, &provider())
        .map_err(|error| format!("{cert_name} and {key_name} are not a certificate and its key: {error}"))?;
    Ok(Arc::new(pair.into()))
}

fn roots(name: &str, pem: &[u8]) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates(name, pem)?) {
        (0, _) => Err(format!("{name}: none of its certificates can be used")),
        _ => Ok(Arc::new(roots)),
    }
}

fn certificates(name: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
    let all = all.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) });
    all.map_err(|error| bad_pem(name, "certificate", &error))
}

/// Describes a bad PEM file. The parser's own messages can quote the file, which may hold a private key.
fn bad_pem(name: &str, wanted: &str, error: &pem::Error) -> String {
    match error {
        pem::Error::NoItemsFound => format!("{name}: not a PEM file with a {wanted}"),
        _ => format!("{name}: the PEM file is cut short or damaged"),
    }
}
