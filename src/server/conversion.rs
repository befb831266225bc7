//! The conversion webhook. The API server calls it for every change to a Workload, to keep its
//! v1beta1 cache, and with whole lists; so objects are opened one at a time.

use axum::body::Bytes;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::api::kueue;

/// A larger request would hold up other work on its thread.
const INLINE_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
struct Review<'a> {
    #[serde(borrow)]
    request: Request<'a>,
}

#[derive(Deserialize)]
struct Request<'a> {
    uid: String,
    #[serde(rename = "desiredAPIVersion")]
    desired_api_version: String,
    #[serde(borrow)]
    objects: Vec<&'a RawValue>,
}

pub async fn serve(body: Bytes) -> Response {
    let answered = if body.len() <= INLINE_BYTES {
        answer(&body)
    } else {
        tokio::task::spawn_blocking(move || answer(&body))
            .await
            .unwrap_or_else(|error| Err(error.to_string()))
    };
    match answered {
        Ok(review) => ([(CONTENT_TYPE, "application/json")], review).into_response(),
        Err(problem) => (StatusCode::BAD_REQUEST, problem).into_response(),
    }
}

fn answer(body: &[u8]) -> Result<Vec<u8>, String> {
    let Review { request } = serde_json::from_slice(body).map_err(|error| error.to_string())?;
    let mut review = Vec::with_capacity(body.len() + 256);
    review.extend(br#"{"apiVersion":"apiextensions.k8s.io/v1","kind":"ConversionReview","response":{"uid":"#);
    review.extend(json!(request.uid).to_string().bytes());
    review.extend(br#","result":{"status":"Success"},"convertedObjects":["#);
    for (index, text) in request.objects.iter().enumerate() {
        if index > 0 {
            review.push(b',');
        }
        let object = serde_json::from_str(text.get()).map_err(|error| error.to_string())?;
        let converted = kueue::convert(object, &request.desired_api_version)?;
        serde_json::to_writer(&mut review, &converted).map_err(|error| error.to_string())?;
    }
    review.extend(b"]}}");
    Ok(review)
}
