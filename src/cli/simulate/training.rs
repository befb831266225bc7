//! The options of `muster simulate` for what a job log does not say.

use clap::ValueEnum;

use super::parse_span;
use crate::api::config::Config;
use crate::api::duration;
use crate::lifecycle::loss::LOST_POD_GRACE;
use crate::model::{Checkpoints, RESIZE_INTERVAL, Span};
use crate::simulate::{Blueprint, Elasticity, Faults, Training};

const CHECKPOINT_INTERVAL: Span = Span::hours(1);
const REPAIR_TIME: Span = Span::hours(1);
/// With faults any closer, a replay would do little else.
const SHORTEST_MTBF: Span = Span::hours(1);

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Goodput")]
pub struct Options {
    /// Let higher priorities preempt lower ones in every queue that does not already
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    preempt: Option<bool>,
    /// Raise the priority of this share of the jobs by one, chosen at random
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    urgent: Option<f64>,
    /// Who is preempted among equals [default: least-loss]
    #[arg(long, value_enum)]
    victims: Option<Victims>,
    /// How often jobs save; 0s is never [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    checkpoint_interval: Option<Span>,
    /// How long a save holds training up [default: 0s]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    checkpoint_cost: Option<Span>,
    /// From when a job's pods run again until it trains [default: 0s]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    restart_time: Option<Span>,
    /// The notice that jobs take before a planned stop [default: 0s]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    notice: Option<Span>,
    /// The longest time limit, which jobs that have none get too; 0s is none
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    max_time: Option<Span>,
    /// Jobs that reach their limit go to the back of their queue
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    requeue: Option<bool>,
    /// Jobs of several pods run at these multiples of their size, such as 0.5:2
    #[arg(long, value_name = "LEAST:MOST", value_parser = parse_sizes)]
    elastic: Option<(f64, f64)>,
    /// How long after a start or a resize an elastic job may grow [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    resize_interval: Option<Span>,
    /// The mean time between failures of one node; 0s is never
    #[arg(long, value_name = "DURATION", value_parser = parse_mtbf)]
    node_mtbf: Option<Span>,
    /// How long a failed node is away [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    repair_time: Option<Span>,
    /// From a lost node's taint until its jobs are placed again [default: the controller's]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    lost_node_delay: Option<Span>,
    /// The mean time between crashes of the programs on one full node; 0s is never
    #[arg(long, value_name = "DURATION", value_parser = parse_mtbf)]
    crash_mtbf: Option<Span>,
    /// From a crash to the retry [default: the controller's]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    retry_pause: Option<Span>,
    /// Picks the urgent jobs and the faults [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Victims {
    LeastLoss,
    Newest,
}

impl Options {
    pub fn or(self, old: Self) -> Self {
        Self {
            preempt: self.preempt.or(old.preempt),
            urgent: self.urgent.or(old.urgent),
            victims: self.victims.or(old.victims),
            checkpoint_interval: self.checkpoint_interval.or(old.checkpoint_interval),
            checkpoint_cost: self.checkpoint_cost.or(old.checkpoint_cost),
            restart_time: self.restart_time.or(old.restart_time),
            notice: self.notice.or(old.notice),
            max_time: self.max_time.or(old.max_time),
            requeue: self.requeue.or(old.requeue),
            elastic: self.elastic.or(old.elastic),
            resize_interval: self.resize_interval.or(old.resize_interval),
            node_mtbf: self.node_mtbf.or(old.node_mtbf),
            repair_time: self.repair_time.or(old.repair_time),
            lost_node_delay: self.lost_node_delay.or(old.lost_node_delay),
            crash_mtbf: self.crash_mtbf.or(old.crash_mtbf),
            retry_pause: self.retry_pause.or(old.retry_pause),
            seed: self.seed.or(old.seed),
        }
    }

    /// A blueprint that has only these assumptions and the controller's settings.
    pub fn blueprint(&self, config: &Config) -> Blueprint {
        let given = |span: Option<Span>| span.filter(|span| !span.is_zero());
        let policy = &config.appwrapper.policy;
        let interval = self.resize_interval.unwrap_or(RESIZE_INTERVAL);
        let mut settings = crate::translate::settings(config);
        settings.least_loss = self.victims != Some(Victims::Newest);
        Blueprint {
            settings,
            preempts: self.preempt.unwrap_or(false),
            urgent_share: self.urgent.unwrap_or(0.0),
            max_time: given(self.max_time),
            seed: self.seed.unwrap_or(0),
            training: Training {
                checkpoints: Checkpoints {
                    notice: self.notice,
                    interval: self.checkpoint_interval.or(Some(CHECKPOINT_INTERVAL)),
                },
                save_time: self.checkpoint_cost.unwrap_or_default(),
                restart_time: self.restart_time.unwrap_or_default(),
                requeues_at_limit: self.requeue.unwrap_or(false),
                elasticity: self.elastic.map(|(least, most)| Elasticity { least, most, interval }),
            },
            faults: Faults {
                node_mtbf: given(self.node_mtbf),
                repair_time: self.repair_time.unwrap_or(REPAIR_TIME),
                lost_node_delay: self.lost_node_delay.unwrap_or(policy.node_grace + LOST_POD_GRACE),
                crash_mtbf: given(self.crash_mtbf),
                retry_pause: self.retry_pause.or(policy.retry_pause),
            },
            ..Blueprint::default()
        }
    }

    /// The options that were given, as they could be typed again.
    pub fn words(&self) -> impl Iterator<Item = String> {
        let span = |span: Option<Span>| span.map(duration::format);
        let victims = self.victims.and_then(|victims| victims.to_possible_value());
        let options = [
            ("--urgent", self.urgent.map(|share| share.to_string())),
            ("--victims", victims.map(|value| value.get_name().to_owned())),
            ("--checkpoint-interval", span(self.checkpoint_interval)),
            ("--checkpoint-cost", span(self.checkpoint_cost)),
            ("--restart-time", span(self.restart_time)),
            ("--notice", span(self.notice)),
            ("--max-time", span(self.max_time)),
            ("--elastic", self.elastic.map(|(least, most)| format!("{least}:{most}"))),
            ("--resize-interval", span(self.resize_interval)),
            ("--node-mtbf", span(self.node_mtbf)),
            ("--repair-time", span(self.repair_time)),
            ("--lost-node-delay", span(self.lost_node_delay)),
            ("--crash-mtbf", span(self.crash_mtbf)),
            ("--retry-pause", span(self.retry_pause)),
            ("--seed", self.seed.map(|seed| seed.to_string())),
        ];
        let switches = [("--preempt", self.preempt), ("--requeue", self.requeue)];
        let on =
            switches.into_iter().filter(|switch| switch.1 == Some(true)).map(|switch| switch.0.to_owned());
        on.chain(options.into_iter().filter_map(|(option, value)| Some(format!("{option} {}", value?))))
    }
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("must be a number from 0 to 1")
}

fn parse_sizes(text: &str) -> Result<(f64, f64), &'static str> {
    let sizes = text.split_once(':').and_then(|(least, most)| least.parse().ok().zip(most.parse().ok()));
    sizes
        .filter(|&(least, most): &(f64, f64)| 0.0 < least && least <= 1.0 && (1.0..=16.0).contains(&most))
        .ok_or("must be LEAST:MOST, the first above 0 and at most 1, and the second from 1 to 16")
}

fn parse_mtbf(text: &str) -> Result<Span, String> {
    let span = duration::parse(text)?;
    (span.is_zero() || (SHORTEST_MTBF..=Span::days(36_500)).contains(&span))
        .then_some(span)
        .ok_or("must be 0s, or from 1h to 36500d".into())
}
