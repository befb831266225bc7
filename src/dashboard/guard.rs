//! Keeps other web sites from reading the dashboard through the user's browser.
//!
//! A site that points its own name at 127.0.0.1 is stopped by the `Host` check. One that asks for
//! the address outright is stopped by `Origin` and `Sec-Fetch-Site`, and by the policies in the reply.

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

const POLICIES: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'self'; img-src 'self'; \
         form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("cross-origin-resource-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

pub async fn admit(request: Request, next: Next) -> Response {
    let mut response = if is_trusted(request.headers()) {
        next.run(request).await
    } else {
        (StatusCode::FORBIDDEN, "The dashboard answers only its own pages, at 127.0.0.1 or localhost.\n")
            .into_response()
    };
    for (name, value) in POLICIES {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Any port will do, since `ssh -L` may change it.
fn is_trusted(headers: &HeaderMap) -> bool {
    let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let Some(host) = header("host").and_then(|host| host.parse::<Authority>().ok()) else { return false };
    let is_loopback =
        ["127.0.0.1", "localhost", "[::1]"].contains(&host.host()) && !host.as_str().contains('@');
    // Following a link from elsewhere shows the page to the user alone.
    let is_link =
        header("sec-fetch-mode") == Some("navigate") && header("sec-fetch-dest") == Some("document");
    is_loopback
        && header("origin").is_none_or(|origin| origin == format!("http://{host}"))
        && (is_link || matches!(header("sec-fetch-site"), None | Some("same-origin" | "none")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_loopback_names_and_the_pages_own_origin_are_trusted() {
        for (headers, expected) in [
            ("host=127.0.0.1:8470", true),
            ("host=localhost:9 origin=http://localhost:9 sec-fetch-site=same-origin", true),
            (
                "host=[::1]:8470 sec-fetch-site=cross-site sec-fetch-mode=navigate sec-fetch-dest=document",
                true,
            ),
            ("accept=*/*", false),
            ("host=rebound.example:8470", false),
            ("host=127.0.0.1.example", false),
            ("host=localhost:9 origin=http://localhost:10", false),
            ("host=localhost:9 origin=null", false),
            ("host=localhost:9 sec-fetch-site=same-site sec-fetch-mode=no-cors", false),
            (
                "host=localhost:9 sec-fetch-site=cross-site sec-fetch-mode=navigate sec-fetch-dest=iframe",
                false,
            ),
        ] {
            let pairs = headers.split(' ').filter_map(|pair| pair.split_once('='));
            let map = pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            assert_eq!(super::is_trusted(&map), expected, "{headers}");
        }
    }
}
