//! The tables, and how a record becomes a row and a row a record. Times are seconds since 1970.

use anyhow::{Result, ensure};

use super::connection::{Cell, Connection, Row, Statement};
use crate::api::history::{AttemptRecord, Entry, JobRecord, Outcome};

/// Each takes the schema to its next version. One that has been released never changes.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE muster_jobs (
        id TEXT PRIMARY KEY, revision BIGINT NOT NULL, namespace TEXT NOT NULL, name TEXT NOT NULL,
        uid TEXT NOT NULL, kind TEXT NOT NULL, submitter TEXT NOT NULL, queue TEXT NOT NULL,
        priority BIGINT NOT NULL, image TEXT NOT NULL, command TEXT NOT NULL, gpus BIGINT NOT NULL,
        pods BIGINT NOT NULL, time_limit BIGINT, submitted BIGINT NOT NULL, updated BIGINT NOT NULL,
        state TEXT NOT NULL, cause TEXT NOT NULL, message TEXT NOT NULL, part_of TEXT NOT NULL);
    CREATE INDEX muster_jobs_by_time ON muster_jobs (submitted, id);
    CREATE INDEX muster_jobs_by_namespace ON muster_jobs (namespace, submitted, id);
    CREATE INDEX muster_jobs_by_name ON muster_jobs (name, namespace);
    CREATE INDEX muster_jobs_by_whole ON muster_jobs (part_of, namespace);

    CREATE TABLE muster_attempts (
        job TEXT NOT NULL, workload TEXT NOT NULL, number BIGINT NOT NULL, namespace TEXT NOT NULL,
        submitter TEXT NOT NULL, queue TEXT NOT NULL, cluster_queue TEXT NOT NULL, flavor TEXT NOT NULL,
        gpus BIGINT NOT NULL, pods BIGINT NOT NULL, nodes TEXT NOT NULL, started BIGINT NOT NULL,
        ended BIGINT NOT NULL, gpu_seconds BIGINT NOT NULL, outcome TEXT NOT NULL, cause TEXT NOT NULL,
        message TEXT NOT NULL, exit_code BIGINT, cluster TEXT NOT NULL, PRIMARY KEY (job, workload, number));
    CREATE INDEX muster_attempts_by_end ON muster_attempts (ended, started);
    CREATE INDEX muster_attempts_long ON muster_attempts (ended) WHERE ended - started > 86400;

    CREATE TABLE muster_daily_usage (
        day BIGINT NOT NULL, namespace TEXT NOT NULL, submitter TEXT NOT NULL, queue TEXT NOT NULL,
        cluster_queue TEXT NOT NULL, flavor TEXT NOT NULL, gpu_seconds BIGINT NOT NULL,
        attempts BIGINT NOT NULL, PRIMARY KEY (day, namespace, submitter, queue, cluster_queue, flavor));
"];

pub const JOB_COLUMNS: &str = "id, revision, namespace, name, uid, kind, submitter, queue, priority, image, \
    command, gpus, pods, time_limit, submitted, updated, state, cause, message, part_of";
pub const ATTEMPT_COLUMNS: &str = "job, workload, number, namespace, submitter, queue, cluster_queue, flavor, \
    gpus, pods, nodes, started, ended, gpu_seconds, outcome, cause, message, exit_code, cluster";

pub async fn migrate(connection: &Connection) -> Result<()> {
    connection.begin().await?;
    connection.script("CREATE TABLE IF NOT EXISTS muster_migrations (version BIGINT PRIMARY KEY)").await?;
    let latest = connection.run(Statement::new("SELECT MAX(version) FROM muster_migrations")).await?;
    let version: usize = latest.into_iter().next().map_or(0, |mut row| row.number());
    ensure!(
        version <= MIGRATIONS.len(),
        "the history's database is at version {version}, from a newer muster; this one knows {}",
        MIGRATIONS.len()
    );
    for (migration, version) in MIGRATIONS.iter().zip(1_i64..).skip(version) {
        connection.script(migration).await?;
        connection
            .run(Statement::new("INSERT INTO muster_migrations VALUES ").list([version.into()]))
            .await?;
    }
    connection.script("COMMIT").await
}

/// With the namespace, so that no Workload can speak for another team's job.
pub fn id_of(job: &JobRecord) -> String {
    format!("{}/{}", job.namespace, job.uid)
}

pub fn job_row(Entry { revision, job }: &Entry) -> Vec<Cell> {
    let mut row = vec![(&id_of(job)).into(), (*revision).into()];
    row.extend([&job.namespace, &job.name, &job.uid, &job.kind, &job.user, &job.queue].map(Cell::from));
    row.extend([i64::from(job.priority).into(), (&job.image).into(), (&job.command).into()]);
    row.extend([job.gpus.into(), job.pods.into(), Cell::Number(job.time_limit_seconds.map(i64::from))]);
    row.extend([job.submitted_at, job.updated_at].map(Cell::from));
    row.extend([&job.state.to_string(), &job.cause, &job.message, &job.part_of].map(Cell::from));
    row
}

/// Without its attempts.
pub fn read_job(mut row: Row) -> Entry {
    let (_, revision) = (row.text(), row.number());
    let job = JobRecord {
        namespace: row.text(),
        name: row.text(),
        uid: row.text(),
        kind: row.text(),
        user: row.text(),
        queue: row.text(),
        priority: row.number(),
        image: row.text(),
        command: row.text(),
        gpus: row.number(),
        pods: row.number(),
        time_limit_seconds: row.optional(),
        submitted_at: row.time(),
        updated_at: row.time(),
        state: Outcome::named(&row.text()),
        cause: row.text(),
        message: row.text(),
        part_of: row.text(),
        ..JobRecord::default()
    };
    Entry { revision, job }
}

/// An attempt with what it takes from its job, so that usage is added up with no join.
#[derive(Clone)]
pub struct AttemptRow {
    pub job: String,
    pub namespace: String,
    pub user: String,
    pub attempt: AttemptRecord,
}

impl AttemptRow {
    pub fn key(&self) -> (String, String, u32) {
        (self.job.clone(), self.attempt.workload.clone(), self.attempt.number)
    }

    pub fn cells(&self) -> Vec<Cell> {
        let Self { job, namespace, user, attempt: it } = self;
        let mut row = vec![job.into(), (&it.workload).into(), it.number.into()];
        row.extend([namespace, user, &it.queue, &it.cluster_queue, &it.flavor].map(Cell::from));
        row.extend([it.gpus.into(), it.pods.into(), (&it.nodes.join(",")).into()]);
        row.extend([it.started_at.into(), it.ended_at.into(), it.gpu_seconds.into()]);
        row.extend([&it.outcome.to_string(), &it.cause, &it.message].map(Cell::from));
        row.extend([Cell::Number(it.exit_code.map(i64::from)), (&it.cluster).into()]);
        row
    }

    pub fn read(mut row: Row) -> Self {
        let (job, workload, number, namespace, user) =
            (row.text(), row.text(), row.number(), row.text(), row.text());
        let attempt = AttemptRecord {
            workload,
            number,
            queue: row.text(),
            cluster_queue: row.text(),
            flavor: row.text(),
            gpus: row.number(),
            pods: row.number(),
            nodes: row.text().split_terminator(',').map(String::from).collect(),
            started_at: row.time(),
            ended_at: row.time(),
            gpu_seconds: row.number(),
            outcome: Outcome::named(&row.text()),
            cause: row.text(),
            message: row.text(),
            exit_code: row.optional(),
            cluster: row.text(),
        };
        Self { job, namespace, user, attempt }
    }
}
