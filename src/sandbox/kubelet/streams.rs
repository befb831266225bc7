//! `exec` and `port-forward`, as a kubelet serves them over WebSockets. Each message starts with the
//! number of its channel.

use anyhow::{Result, bail};
use axum::body::Body;
use axum::extract::{Path, Query, Request, State};
use axum::response::{IntoResponse, Response};
use futures::{SinkExt, StreamExt};
use http::StatusCode;
use http::header::SEC_WEBSOCKET_PROTOCOL;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::logs::Store;
use super::pretend;
use crate::sandbox::exec::session::{Input, Link};

const PROTOCOLS: [&str; 2] = ["v5.channel.k8s.io", "v4.channel.k8s.io"];
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;
/// For a forwarded port.
const DATA: u8 = 0;
const ERROR: u8 = 1;

type Parameters = Query<Vec<(String, String)>>;

pub async fn exec(
    State(store): State<Store>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(parameters): Parameters,
    request: Request,
) -> Response {
    let Some(inside) = store.running(&namespace, &pod, Some(&container)) else { return not_running(&pod) };
    let all = |key| parameters.iter().filter(move |(name, _)| name == key).map(|(_, value)| value.clone());
    let (command, tty, has_input) =
        (Vec::from_iter(all("command")), all("tty").count() > 0, all("input").count() > 0);
    upgrade(request, move |mut link| async move {
        if !has_input {
            link.input.close();
        }
        let output = link.output.clone();
        let code = match &inside.entrance {
            Some(entrance) => entrance.run(&command, tty, link).await,
            None => Ok(pretend::run(&inside, &command, tty, link).await),
        };
        let _ = output.send((STATUS, status(code).to_string().into())).await;
    })
}

pub async fn port_forward(
    State(store): State<Store>,
    Path((namespace, pod)): Path<(String, String)>,
    Query(parameters): Parameters,
    request: Request,
) -> Response {
    let Some(inside) = store.running(&namespace, &pod, None) else { return not_running(&pod) };
    let port =
        parameters.iter().find(|(name, _)| name == "port").and_then(|(_, port)| port.parse::<u16>().ok());
    let Some(port) = port else {
        return refusal("the sandbox forwards one port at a time, for `muster port-forward`");
    };
    upgrade(request, move |link| async move {
        let output = link.output.clone();
        for channel in [DATA, ERROR] {
            let _ = output.send((channel, port.to_le_bytes().into())).await;
        }
        let forwarded = async {
            let Some(entrance) = &inside.entrance else {
                bail!("nothing listens in a simulated pod; start the sandbox with --exec");
            };
            entrance.connect(port, link, [DATA, ERROR]).await
        };
        if let Err(error) = forwarded.await {
            let _ = output.send((ERROR, format!("{error:#}").into())).await;
        }
    })
}

fn not_running(pod: &str) -> Response {
    refusal(&format!("pod {pod:?} has no such running container"))
}

fn refusal(why: &str) -> Response {
    (StatusCode::BAD_REQUEST, why.to_owned()).into_response()
}

fn status(code: Result<u8>) -> Value {
    match code {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => json!({
            "metadata": {},
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "message": format!("the command exited with {code}"),
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
        Err(error) => json!({"metadata": {}, "status": "Failure", "message": format!("{error:#}")}),
    }
}

/// Runs `work` on the socket until it ends, or the client leaves.
fn upgrade<Work>(mut request: Request, work: impl FnOnce(Link) -> Work + Send + 'static) -> Response
where
    Work: Future<Output = ()> + Send + 'static,
{
    let offered = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter().flat_map(|value| value.to_str());
    let offered: Vec<_> = offered.flat_map(|list| list.split(',')).map(str::trim).collect();
    let protocol = PROTOCOLS.into_iter().find(|protocol| offered.contains(protocol));
    let (Some(protocol), Ok(mut response)) = (protocol, create_response_with_body(&request, Body::empty))
    else {
        return refusal("the sandbox's nodes speak WebSockets, and not SPDY");
    };
    response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, http::HeaderValue::from_static(protocol));
    let upgraded = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let Ok(upgraded) = upgraded.await else { return };
        let socket = WebSocketStream::from_raw_socket(TokioIo::new(upgraded), Role::Server, None).await;
        let (mut sink, mut source) = socket.split();
        let ((to_work, input), (output, mut from_work)) =
            (mpsc::channel(4), mpsc::channel::<(u8, Vec<u8>)>(4));
        let working = async {
            work(Link { input, output }).await;
            std::future::pending::<()>().await;
        };
        let receiving = async {
            while let Some(Ok(message)) = source.next().await {
                if let Message::Binary(bytes) = message
                    && let Some(input) = read(&bytes)
                {
                    // The work may want no more.
                    let _ = to_work.send(input).await;
                }
            }
        };
        let sending = async {
            while let Some((channel, bytes)) = from_work.recv().await
                && sink.send(Message::binary([&[channel], &bytes[..]].concat())).await.is_ok()
            {}
            // Closing the socket before the client has would cut off what it has yet to read.
            let _ = sink.close().await;
            tokio::time::sleep(std::time::Duration::from_secs(60)).await;
        };
        tokio::select! {
            () = working => {}
            () = receiving => {}
            () = sending => {}
        }
    });
    response
}

fn read(message: &[u8]) -> Option<Input> {
    match message {
        [DATA, bytes @ ..] => Some(Input::Bytes(bytes.into())),
        [CLOSE, DATA] => Some(Input::End),
        [RESIZE, size @ ..] => {
            let size: kube::api::TerminalSize = serde_json::from_slice(size).ok()?;
            Some(Input::Resize { columns: size.width, rows: size.height })
        }
        _ => None,
    }
}
