//! Serves sentence embeddings on loopback, with a deadline, a memory limit, and a model that can be
//! replaced under load.
//!
//! `tools/export/real-models DIR minilm` compiles the model. Then:
//! `cargo run --release -p example-service -- DIR PORT DEADLINE_MS`
//!
//! `POST /embed` takes a JSON list of sentences. `POST /reload` loads `DIR/minilm.so` again.

use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Json, State};
use axum::http::StatusCode;
use axum::routing::post;
use packrt::{Device, ErrorKind, Model, ModelFunction, Module, Tensor};
use tokenizers::{EncodeOptions, Tokenizer};
use tokio::sync::Semaphore;

const MEMORY_LIMIT: usize = 64 << 20;
/// More would only wait past their deadlines, so they are turned away at once.
const MOST_ACCEPTED: usize = 8;

type Reply<T> = Result<T, (StatusCode, String)>;

struct Service {
    library: PathBuf,
    tokenizer: Tokenizer,
    main: RwLock<ModelFunction>,
    places: Semaphore,
    deadline: Duration,
}

fn load(library: &Path) -> packrt::Result<ModelFunction> {
    // SAFETY: we compiled this library, and only we can write to its folder.
    let module = unsafe { Module::load(library) }?;
    Model::new(&module, Device::CPU)?.with_memory_limit(MEMORY_LIMIT).function("main")
}

fn refusal(error: packrt::Error) -> (StatusCode, String) {
    let status = match error.kind() {
        kind if kind == ErrorKind::INPUT => StatusCode::BAD_REQUEST,
        kind if kind == ErrorKind::OUT_OF_MEMORY => StatusCode::PAYLOAD_TOO_LARGE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, error.to_string())
}

async fn embeddings(
    main: ModelFunction,
    sentences: Vec<Vec<u32>>,
) -> packrt::Result<Vec<Vec<f32>>> {
    let length = sentences.iter().map(Vec::len).max().unwrap_or(0);
    let padded = |value: fn(u32) -> i64| {
        let row = |ids: &Vec<u32>| {
            Vec::from_iter((0..length).map(|at| ids.get(at).map_or(0, |id| value(*id))))
        };
        Tensor::from_slice(
            &Vec::from_iter(sentences.iter().flat_map(row)),
            [sentences.len(), length],
        )
    };
    let (ids, mask, types) = (padded(i64::from)?, padded(|_| 1)?, padded(|_| 0)?);
    let inputs = [("input_ids", ids), ("attention_mask", mask), ("token_type_ids", types)];
    let outputs = main.run_async(&inputs).await?;
    let (width, hidden) = (outputs[0].shape()[2], outputs[0].read::<f32>()?);
    let mean = |(tokens, ids): (&[f32], &Vec<u32>)| {
        let sum = |at| tokens[at..].iter().step_by(width).take(ids.len()).sum::<f32>();
        (0..width).map(|at| sum(at) / ids.len() as f32).collect()
    };
    Ok(hidden.chunks(length * width).zip(&sentences).map(mean).collect())
}

async fn embed(
    State(service): State<Arc<Service>>,
    Json(texts): Json<Vec<String>>,
) -> Reply<Json<Vec<Vec<f32>>>> {
    let busy = |_| (StatusCode::SERVICE_UNAVAILABLE, "too many requests".into());
    let _place = service.places.try_acquire().map_err(busy)?;
    let tokenize = |text: &String| {
        let encoded = service
            .tokenizer
            .encode(text.as_str(), &EncodeOptions::default().without_padding())
            .wait();
        let encoded = encoded.map_err(|cause| (StatusCode::BAD_REQUEST, cause.to_string()))?;
        Ok(encoded.iter().flat_map(|part| part.ids()).copied().collect())
    };
    let sentences = texts.iter().map(tokenize).collect::<Reply<_>>()?;
    let main = service.main.read().unwrap().clone();
    // The timeout drops the call, which stops it. So does a client that hangs up.
    let outcome = tokio::time::timeout(service.deadline, embeddings(main, sentences)).await;
    let late = |_| (StatusCode::GATEWAY_TIMEOUT, "the deadline has passed".into());
    outcome.map_err(late)?.map(Json).map_err(refusal)
}

/// Running calls keep the old model until they end. After a failure, it goes on serving.
async fn reload(State(service): State<Arc<Service>>) -> Reply<()> {
    let replace = move || {
        let new = load(&service.library)?;
        Ok(std::mem::replace(&mut *service.main.write().unwrap(), new))
    };
    tokio::task::spawn_blocking(replace).await.unwrap().map(drop).map_err(refusal)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let [_, folder, port, deadline] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: example-service DIR PORT DEADLINE_MS".into());
    };
    let library = Path::new(folder).join("minilm.so");
    let service = Service {
        tokenizer: tokenizers::from_str(&std::fs::read_to_string(
            library.with_file_name("tokenizer.json"),
        )?)?,
        main: load(&library)?.into(),
        places: Semaphore::new(MOST_ACCEPTED),
        deadline: Duration::from_millis(deadline.parse()?),
        library,
    };
    let routes = axum::Router::new().route("/embed", post(embed)).route("/reload", post(reload));
    let routes = routes.layer(DefaultBodyLimit::max(256 << 10)).with_state(Arc::new(service));
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port.parse()?)).await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, routes).await?)
}
