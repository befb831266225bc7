//! `muster dashboard`: serves the web page on loopback until it is interrupted.

use std::io::{self, Write};
use std::net::Ipv4Addr;

use anyhow::Context;
use tokio::net::TcpListener;

use super::connection::Connection;
use crate::view::Scope;

const USUAL_PORT: u16 = 8470;

#[derive(clap::Args)]
pub struct Args {
    /// The port on 127.0.0.1 [default: 8470, or a free one if that is taken]
    #[arg(short, long)]
    port: Option<u16>,
    /// Every namespace that you may read; the default without -n
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let scope =
        if args.connection.namespace.is_some() && !args.all_namespaces { Scope::Own } else { Scope::Widest };
    args.connection.run(async |client| {
        let port = args.port.unwrap_or(USUAL_PORT);
        let listener = match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
            Err(_) if args.port.is_none() => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
            bound => bound.with_context(|| format!("cannot listen on port {port}"))?,
        };
        writeln!(io::stdout(), "Dashboard: http://{}/", listener.local_addr()?)?;
        crate::dashboard::serve(scope, client, args.connection.flags(), listener).await
    })
}
