//! How long reports take over a month of 1,000,000 attempts.
//!
//! `cargo bench --bench history` uses a new SQLite file. With `-- URL` it uses that database, which must be empty.

use std::time::Instant;

use muster::history::{AttemptRecord, Call, Database, Entry, Filter, Group, JobRecord, Outcome, Usage};
use muster::model::{Span, Time};

const JOBS: u32 = 250_000;
const ATTEMPTS_EACH: u32 = 4;
const BATCH: u32 = 1000;
const USERS: u32 = 300;
const DAYS: i64 = 31;

fn start() -> Time {
    "2025-01-01T00:00:00Z".parse().unwrap()
}

/// Each user has a namespace among 30, and jobs in any of 3 flavors. One job in a thousand runs for days.
fn job(number: u32, random: &mut fastrand::Rng) -> Entry {
    let submitted_at = start() + Span::seconds(i64::from(number) * DAYS * 86_400 / i64::from(JOBS));
    let (user, gpus, mut now) = (random.u32(..USERS), 1 << random.u32(..5), submitted_at);
    let longest = if number.is_multiple_of(1000) { 200_000 } else { 3600 };
    let (team, uid) = (format!("team-{}", user % 30), format!("{:032x}", random.u128(..)));
    let attempt = |number| {
        let (started_at, ran) = (now, random.i64(10..longest));
        now += Span::seconds(ran);
        AttemptRecord {
            workload: uid.clone(),
            number,
            queue: "default-queue".into(),
            cluster_queue: team.clone(),
            flavor: format!("flavor-{}", random.u8(..3)),
            gpus,
            pods: 1,
            nodes: vec![format!("node-{}", random.u32(..1000))],
            started_at,
            ended_at: now,
            gpu_seconds: ran * i64::from(gpus),
            outcome: if number == ATTEMPTS_EACH { Outcome::Succeeded } else { Outcome::Preempted },
            ..AttemptRecord::default()
        }
    };
    let attempts = (1..=ATTEMPTS_EACH).map(attempt).collect();
    let job = JobRecord {
        name: format!("job-{number}"),
        namespace: team,
        uid,
        kind: "AppWrapper".into(),
        user: format!("user-{user}"),
        image: "registry.example.com/lab/trainer:2025.01".into(),
        command: format!("python train.py --seed {number}"),
        submitted_at,
        updated_at: now,
        state: Outcome::Succeeded,
        attempts,
        ..JobRecord::default()
    };
    Entry { revision: 1, job }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("history.db");
    let database = match std::env::args().skip(1).find(|word| !word.starts_with('-')) {
        Some(url) => Database::at(&url)?,
        None => Database::in_file(file.clone()),
    };
    let (began, mut random) = (Instant::now(), fastrand::Rng::with_seed(1));
    let mut stretches = Vec::new();
    for first in (0..JOBS).step_by(BATCH as usize) {
        let entries: Vec<Entry> = (first..first + BATCH).map(|number| job(number, &mut random)).collect();
        stretches.extend(
            entries.iter().flat_map(|it| &it.job.attempts).map(|it| (it.started_at, it.ended_at, it.gpus)),
        );
        database.call(Call::Add { entries, kept_since: Time::UNIX_EPOCH }).await?;
    }
    println!("recorded {} attempts in {:.0?}", stretches.len(), began.elapsed());
    if let Ok(metadata) = std::fs::metadata(&file) {
        println!("the file has {} MB", metadata.len() / 1_000_000);
    }

    let month = (start(), start() + Span::days(DAYS));
    let off_midnight = (month.0 + Span::hours(5), month.1 - Span::hours(5));
    for (title, (since, until), by) in [
        ("the month by user", month, &[Group::User][..]),
        ("the month by queue", month, &[Group::Queue]),
        ("the month by day and flavor", month, &[Group::Day, Group::Flavor]),
        ("by user, from and to a time of day", off_midnight, &[Group::User]),
    ] {
        let (began, filter) =
            (Instant::now(), Filter { since: Some(since), until: Some(until), ..Filter::default() });
        let usage: Usage =
            serde_json::from_value(database.call(Call::Usage { filter, by: by.to_vec() }).await?)?;
        println!("{title}: {} rows in {:.0?}", usage.items.len(), began.elapsed());
        let within = |(from, to, gpus): &(Time, Time, u32)| {
            (until.min(*to) - since.max(*from)).num_seconds().max(0) * i64::from(*gpus)
        };
        let total: i64 = usage.items.iter().map(|row| row.gpu_seconds).sum();
        anyhow::ensure!(total == stretches.iter().map(within).sum::<i64>(), "that report does not add up");
    }
    let (began, filter) = (Instant::now(), Filter { namespace: Some("team-1".into()), ..Filter::default() });
    database.call(Call::Jobs { filter, submitted_since: None, after: None, most: 50 }).await?;
    println!("a namespace's newest 50 jobs: {:.0?}", began.elapsed());
    Ok(())
}
