//! Reaching PostgreSQL by a URL as libpq reads it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::client::ConfigExt;
use tokio::task::AbortHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::connection::{Cell, Row, Statement};

/// Writers take turns. One that freezes loses its turn, and its transaction with it.
const BEGIN: &str = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '30s'; \
                     SELECT pg_advisory_xact_lock(hashtext('muster history'))";

pub struct Server {
    config: tokio_postgres::Config,
    verifies: bool,
    /// The file of the authorities that may vouch for it. Without one, the system's may.
    roots: Option<String>,
}

impl Server {
    /// No error repeats the URL, which holds a password.
    pub fn at(url: &str) -> Result<Self> {
        let (address, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut mode, mut roots, mut rest) = (None, None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", path)) => {
                    roots = Some(percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned())
                }
                _ => rest.push(pair),
            }
        }
        let plain = format!("{address}?{}", rest.join("&"));
        let config = plain.trim_end_matches('?').parse::<tokio_postgres::Config>();
        let mut config = config.context("the URL of the history's database is not valid")?;
        let (ssl_mode, verifies) = match mode {
            Some("disable") => (SslMode::Disable, false),
            None | Some("allow" | "prefer") if roots.is_none() => (SslMode::Prefer, false),
            None | Some("allow" | "prefer" | "require") => (SslMode::Require, roots.is_some()),
            Some("verify-ca" | "verify-full") => (SslMode::Require, true),
            Some(_) => bail!("the history's sslmode must be disable, prefer, require or verify-full"),
        };
        config.ssl_mode(ssl_mode).application_name("muster").connect_timeout(Duration::from_secs(5));
        Ok(Self { config, verifies, roots: roots.filter(|path| path != "system") })
    }

    pub async fn connect(&self) -> Result<Session> {
        let mut trust = kube::Config::new(http::Uri::from_static("https://postgres"));
        trust.accept_invalid_certs = !self.verifies;
        trust.root_cert = match &self.roots {
            _ if !self.verifies => Some(Vec::new()),
            Some(path) => {
                let file = tokio::fs::read(path).await.with_context(|| format!("cannot read {path}"))?;
                Some(CertificateDer::pem_slice_iter(&file).flatten().map(|der| der.to_vec()).collect())
            }
            None => None,
        };
        let tls = MakeRustlsConnect::new(trust.rustls_client_config()?);
        let (client, connection) = self.config.connect(tls).await.context("cannot reach PostgreSQL")?;
        Ok(Session { client, connection: tokio::spawn(connection).abort_handle() })
    }
}

pub struct Session {
    client: tokio_postgres::Client,
    connection: AbortHandle,
}

impl Drop for Session {
    /// The connection would otherwise wait for the answers of a server that may never give them.
    fn drop(&mut self) {
        self.connection.abort();
    }
}

impl Session {
    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    pub async fn begin(&self) -> Result<()> {
        self.script(BEGIN).await
    }

    pub async fn script(&self, text: &str) -> Result<()> {
        Ok(self.client.batch_execute(text).await?)
    }

    pub async fn run(&self, statement: Statement) -> Result<Vec<Row>> {
        let values: Vec<_> = statement.values.iter().map(typed).collect();
        self.client.query_typed(&statement.text, &values).await?.iter().map(read).collect()
    }
}

fn typed(value: &Cell) -> (&(dyn ToSql + Sync), Type) {
    match value {
        Cell::Number(number) => (number, Type::INT8),
        Cell::Text(text) => (text, Type::TEXT),
    }
}

fn read(row: &tokio_postgres::Row) -> Result<Row> {
    let cell = |(at, column): (usize, &tokio_postgres::Column)| match *column.type_() == Type::TEXT {
        true => row.try_get(at).map(Cell::Text),
        false => row.try_get(at).map(Cell::Number),
    };
    Ok(Row(row.columns().iter().enumerate().map(cell).collect::<Result<Vec<_>, _>>()?.into_iter()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_asks_for_the_checks_that_libpq_would_make() {
        let read = |query: &str| {
            let server = Server::at(&format!("postgresql://ada:secret@db/muster{query}")).unwrap();
            (server.config.get_ssl_mode(), server.verifies)
        };
        assert_eq!(read(""), (SslMode::Prefer, false));
        assert_eq!(read("?sslmode=require&connect_timeout=3"), (SslMode::Require, false));
        assert_eq!(read("?sslmode=require&sslrootcert=/ca.crt"), (SslMode::Require, true));
        assert_eq!(read("?sslmode=verify-full"), (SslMode::Require, true));
    }

    #[test]
    fn a_bad_url_is_refused_without_showing_its_password() {
        for end in [":port/muster", "/muster?sslmode=sure", "/muster?colour=red"] {
            let error = Server::at(&format!("postgres://ada:secret@db{end}")).err().unwrap();
            assert!(!format!("{error:#}").contains("secret"), "{error:#}");
        }
    }
}
