//! The connections to worker clusters. Each has its own client, and its own limits on what is in flight.

use std::collections::HashMap;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{STRIDE, requests};
use crate::api::watch::Update;
use crate::cluster::client::connect_to_worker;
use crate::cluster::watch::Watch;
use crate::cluster::writer::Writer;
use crate::controller::{Input, Subscription, WatchEvent, WorkerEffect, WorkerInput};

struct Connection {
    writer: Writer,
    updates: mpsc::Sender<Update<WatchEvent>>,
    /// Dropping it ends the watches, and gives up the requests: a leader that stops waits for no worker.
    tasks: JoinSet<()>,
}

pub struct Workers {
    connections: HashMap<u32, Connection>,
    sender: mpsc::Sender<Input>,
    pub inputs: mpsc::Receiver<Input>,
}

impl Workers {
    pub fn new() -> Self {
        let (sender, inputs) = mpsc::channel(2 * STRIDE);
        Self { connections: HashMap::new(), sender, inputs }
    }

    /// `home` writes to the manager's own cluster.
    pub fn carry_out(&mut self, number: u32, effect: WorkerEffect, home: &Writer) {
        let sender = self.sender.clone();
        // The receiver lives as long as the tasks do.
        let tell = async move |input| drop(sender.send(Input::Worker(number, input)).await);
        match (effect, self.connections.get_mut(&number)) {
            (WorkerEffect::Connect(credentials), _) => match connect_to_worker(&credentials) {
                Ok(client) => {
                    let ((updates, mut received), mut tasks) = (mpsc::channel(STRIDE), JoinSet::new());
                    tasks.spawn(async move {
                        while let Some(update) = received.recv().await {
                            tell(WorkerInput::Watch(update)).await;
                        }
                    });
                    self.connections
                        .insert(number, Connection { writer: home.for_worker(client), updates, tasks });
                }
                Err(why) => drop(tokio::spawn(async move { tell(WorkerInput::Unusable(why)).await })),
            },
            (WorkerEffect::Disconnect, _) => drop(self.connections.remove(&number)),
            (WorkerEffect::Watch(Subscription { watch, source, decode }), Some(it)) => {
                let (client, paths, updates) =
                    (it.writer.client.clone(), it.writer.paths.clone(), it.updates.clone());
                it.tasks.spawn(Watch { client, paths, source, watch, decode, updates }.run());
            }
            (WorkerEffect::Run(batch), Some(it)) => {
                while it.tasks.try_join_next().is_some() {}
                let report = requests::send(batch, it.writer.clone());
                it.tasks.spawn(async move { tell(WorkerInput::Done(report.await)).await });
            }
            (_, None) => {}
        }
    }
}
