//! The store's rules, on SQLite. tests/e2e/history.rs has those of PostgreSQL, the spool and the server.

use std::collections::BTreeMap;

use super::*;
use crate::api::history::Page;
use crate::lifecycle::samples::at;

const DAY: i64 = 86_400;

fn attempt(number: u32, started: i64, ended: i64, gpus: u32, outcome: Outcome) -> AttemptRecord {
    AttemptRecord {
        workload: "workload".into(),
        number,
        queue: "local".into(),
        cluster_queue: "team".into(),
        flavor: "h100".into(),
        gpus,
        nodes: vec!["a".into(), "b".into()],
        started_at: at(started),
        ended_at: at(ended),
        gpu_seconds: (ended - started) * i64::from(gpus),
        outcome,
        ..AttemptRecord::default()
    }
}

fn entry(namespace: &str, job: u32, revision: i64, attempt: AttemptRecord) -> Entry {
    let job = JobRecord {
        name: format!("job-{job}"),
        namespace: namespace.into(),
        uid: job.to_string(),
        user: format!("o'user-{}", job % 3),
        command: "echo $1 '); DROP TABLE muster_jobs; --".into(),
        submitted_at: at(i64::from(job / 2)),
        updated_at: attempt.ended_at,
        state: attempt.outcome,
        attempts: vec![attempt],
        ..JobRecord::default()
    };
    Entry { revision, job }
}

struct Kept {
    database: Database,
    _folder: tempfile::TempDir,
}

impl Kept {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { database: Database::in_file(folder.path().join("new/history.db")), _folder: folder }
    }

    async fn add(&self, entries: &[Entry]) {
        self.database
            .call(Call::Add { entries: entries.to_vec(), kept_since: Time::UNIX_EPOCH })
            .await
            .unwrap();
    }

    /// Read three at a time.
    async fn jobs(&self, filter: &Filter) -> Vec<JobRecord> {
        let (mut all, mut after) = (Vec::new(), None);
        loop {
            let call = Call::Jobs { filter: filter.clone(), submitted_since: None, after, most: 3 };
            let page: Page = serde_json::from_value(self.database.call(call).await.unwrap()).unwrap();
            all.extend(page.items);
            let Some(next) = page.next else { return all };
            after = next.split_once('/').map(|(time, id)| (time.parse().unwrap(), id.to_owned()));
        }
    }

    async fn usage(&self, filter: &Filter, by: &[Group]) -> BTreeMap<String, (i64, i64)> {
        let answer =
            self.database.call(Call::Usage { filter: filter.clone(), by: by.to_vec() }).await.unwrap();
        let rows = serde_json::from_value::<Usage>(answer).unwrap().items.into_iter();
        rows.map(|row| (row.keys.join(" "), (row.gpu_seconds, row.attempts))).collect()
    }
}

#[tokio::test]
async fn entries_in_any_order_and_any_number_of_times_give_each_attempt_once_and_exact_totals() {
    let kept = Kept::new();
    for seed in 0..12 {
        let (mut random, namespace) = (fastrand::Rng::with_seed(seed), format!("team-{seed}"));
        let (mut news, mut truth) = (Vec::new(), Vec::new());
        for job in 0..8 {
            let mut now = random.i64(0..3 * DAY);
            for number in 1..=random.u32(1..4) {
                let longest = if random.bool() { 3 * DAY } else { 4000 };
                let (gpus, ends) = (random.u32(0..9), now + random.i64(0..longest));
                // A leader that has yet to see the end counts on past it.
                for heard in [now, random.i64(now..=ends + 100)] {
                    let running = attempt(number, now, heard, gpus, Outcome::Running);
                    news.push(entry(&namespace, job, i64::from(2 * number - 1), running));
                }
                let ended = entry(
                    &namespace,
                    job,
                    i64::from(2 * number),
                    attempt(number, now, ends, gpus, Outcome::Failed),
                );
                news.extend([ended.clone(), ended.clone()]);
                truth.push(ended.job);
                now = ends;
            }
        }
        random.shuffle(&mut news);
        for batch in news.chunks(random.usize(5..40)) {
            kept.add(batch).await;
        }

        let filter = Filter { namespace: Some(namespace), ..Filter::default() };
        let mut jobs = kept.jobs(&filter).await;
        jobs.reverse();
        assert!(
            jobs.iter().flat_map(|job| &job.attempts).eq(truth.iter().flat_map(|job| &job.attempts)),
            "seed {seed}"
        );
        assert!(
            jobs.iter().all(|job| job.state == Outcome::Failed && job.command == truth[0].command),
            "seed {seed}"
        );
        for _ in 0..8 {
            let grain = if random.bool() { DAY } else { 1 };
            let since = random.i64(0..6 * DAY) / grain * grain;
            let until = since + random.choice([500, DAY, 4 * DAY + 7]).unwrap();
            let mut expected: BTreeMap<String, (i64, i64)> = BTreeMap::new();
            for (job, attempt) in truth.iter().map(|job| (job, &job.attempts[0])) {
                let ran = (attempt.ended_at.min(at(until)) - attempt.started_at.max(at(since))).num_seconds();
                let total = expected.entry(job.user.clone()).or_default();
                total.0 += ran.max(0) * i64::from(attempt.gpus);
                total.1 += i64::from((at(since)..at(until)).contains(&attempt.started_at));
            }
            expected.retain(|_, total| *total != (0, 0));
            let window = Filter { since: Some(at(since)), until: Some(at(until)), ..filter.clone() };
            assert_eq!(kept.usage(&window, &[Group::User]).await, expected, "seed {seed}");
        }
    }
}

#[tokio::test]
async fn usage_is_told_by_day_and_old_days_are_forgotten_for_good() {
    let kept = Kept::new();
    let old = entry("a", 1, 2, attempt(1, 0, 100, 1, Outcome::Succeeded));
    let long = entry("a", 2, 2, attempt(1, DAY - 10, 2 * DAY + 20, 2, Outcome::Succeeded));
    kept.add(&[old.clone(), long]).await;
    let days = async || kept.usage(&Filter::default(), &[Group::Day, Group::LocalQueue]).await;
    let day = |date: &str, total| (format!("2024-10-{date} a/local"), total);
    assert_eq!(days().await, [day("04", (120, 2)), day("05", (2 * DAY, 0)), day("06", (40, 0))].into());

    let kept_since = at(DAY + 5);
    assert_eq!(kept.database.call(Call::Prune { kept_since }).await.unwrap(), false);
    kept.database.call(Call::Add { entries: vec![old], kept_since }).await.unwrap();
    assert_eq!(days().await, [day("05", (2 * DAY, 0)), day("06", (40, 0))].into());
    let by_queue = Filter { queue: Some("team".into()), ..Filter::default() };
    assert_eq!(Vec::from_iter(kept.jobs(&by_queue).await.into_iter().map(|job| job.name)), ["job-2"]);
}

#[tokio::test]
async fn a_database_from_a_newer_muster_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("history.db");
    let newer = "CREATE TABLE muster_migrations (version BIGINT); INSERT INTO muster_migrations VALUES (99)";
    rusqlite::Connection::open(&path).unwrap().execute_batch(newer).unwrap();
    let error = Database::in_file(path).call(Call::Prune { kept_since: at(0) }).await.unwrap_err();
    assert!(error.to_string().contains("newer muster"), "{error}");
}

#[tokio::test]
async fn a_job_is_found_by_its_arrays_name_and_between_two_refreshes() {
    let (kept, mut member) = (Kept::new(), entry("lab", 1, 1, attempt(1, 0, 100, 8, Outcome::Running)));
    member.job.part_of = "sweep".into();
    kept.add(&[member, entry("lab", 2, 1, attempt(1, 0, 100, 8, Outcome::Failed))]).await;
    let names = async |filter| Vec::from_iter(kept.jobs(&filter).await.into_iter().map(|job| job.name));
    assert_eq!(names(Filter { name: Some("sweep".into()), ..Filter::default() }).await, ["job-1"]);
    assert_eq!(names(Filter { since: Some(at(150)), ..Filter::default() }).await, ["job-1"]);
    assert_eq!(names(Filter { since: Some(at(DAY)), ..Filter::default() }).await, [""; 0]);
}
