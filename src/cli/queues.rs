//! `muster queues`: quota, use and borrowing along the cohort tree.

use std::io::{self, Write};

use console::Style;
use serde_json::json;

use super::connection::Connection;
use super::terminal::{self, Cell, Format, Table};
use crate::model::Amount;
use crate::view::{Branch, Cache, Closed, Level, Scope, Share, Subject, Unqueued, Watches, figure};

const BAR_WIDTH: f64 = 20.0;
const MOST_UNQUEUED: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The LocalQueues of every namespace that you may read; the default without -n
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// `wide` shows every resource, not only GPUs and what is nearly used up
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let is_confined = args.connection.namespace.is_some() && !args.all_namespaces;
    let (cache, reads_quota) = args.connection.run(async |client| {
        let (mut watches, mut cache) = (Watches::new(&client), Cache::default());
        let scope = if is_confined { Scope::Own } else { Scope::Widest };
        cache.gpu_pods_only = true;
        watches.add(
            &[Subject::Cohort, Subject::ClusterQueue, Subject::LocalQueue, Subject::Workload, Subject::Node],
            scope,
        );
        watches.add(&[Subject::MultiKueueCluster], scope);
        watches.add_unfinished_pods(scope);
        watches.settle(|subject, change| cache.apply(subject, change)).await?;
        watches.require(Subject::ClusterQueue).or_else(|_| watches.require(Subject::LocalQueue))?;
        cache.complete(&client, &watches).await;
        Ok((cache, watches.require(Subject::ClusterQueue).is_ok()))
    })?;
    let (tree, closed, unqueued) = (cache.tree(), cache.closed(None), cache.unqueued());
    let budgets = cache.budgets(crate::view::now());
    let clusters = cache.clusters();
    let mut data = json!({"items": tree, "closedNodes": closed, "unqueued": unqueued, "budgets": budgets});
    if !clusters.is_empty() {
        data["clusters"] = json!(clusters);
    }
    if terminal::print_data(args.output, &data)? {
        return Ok(());
    }
    if tree.is_empty() {
        terminal::remark("No queues found.");
    } else {
        let sees_quota = reads_quota || tree.iter().any(|branch| branch.level == Level::ClusterQueue);
        print_tree(&tree, sees_quota, args.output == Some(Format::Wide))?;
    }
    budgets
        .iter()
        .try_for_each(|budget| writeln!(io::stdout(), "{}", terminal::plain(&budget.to_string())))?;
    clusters.iter().try_for_each(|it| writeln!(io::stdout(), "{}", terminal::plain(&it.to_string())))?;
    Ok(print_capacity(&closed, &unqueued)?)
}

/// Says what quota promises and the queues cannot use.
pub fn print_capacity(closed: &[Closed], unqueued: &[Unqueued]) -> io::Result<()> {
    let mut lines: Vec<_> = closed.iter().map(Closed::sentence).collect();
    lines.extend(unqueued.iter().take(MOST_UNQUEUED).map(Unqueued::sentence));
    if unqueued.len() > MOST_UNQUEUED {
        lines.push(format!("So do {} more; `-o yaml` lists them all.", unqueued.len() - MOST_UNQUEUED));
    }
    lines.extend(unqueued.first().map(|_| Unqueued::ADVICE.into()));
    lines.iter().try_for_each(|line| {
        writeln!(
            io::stdout(),
            "{} {}",
            terminal::paint("note:", &Style::new().yellow()),
            terminal::plain(line)
        )
    })
}

fn print_tree(tree: &[Branch], sees_quota: bool, is_wide: bool) -> io::Result<()> {
    let mut table = Table::default();
    let columns = ["NAME", "KIND", "RUNNING", "WAITING", "RESOURCE", "USED", "QUOTA", "BORROWED"];
    table.heading(&columns[..if sees_quota { 8 } else { 6 }]);
    for (index, branch) in tree.iter().enumerate() {
        let has_children = tree.get(index + 1).is_some_and(|next| next.path.len() > branch.path.len());
        add_rows(&mut table, branch, has_children, is_wide);
    }
    table.print()?;
    for branch in tree {
        if let Some(why) = &branch.inactive {
            terminal::warn(&format!("{} admits nothing: {why}", branch.title()));
        }
    }
    if !sees_quota {
        terminal::remark("Quota is kept in ClusterQueues, which you are not allowed to read.");
    }
    Ok(())
}

fn add_rows(table: &mut Table, branch: &Branch, has_children: bool, is_wide: bool) {
    let stems =
        |path: &[bool]| path.iter().map(|is_last| if *is_last { "   " } else { "│  " }).collect::<String>();
    let twig = match branch.path.split_last() {
        Some((is_last, above)) => stems(above) + if *is_last { "└─ " } else { "├─ " },
        None => String::new(),
    };
    let style = if branch.level == Level::Cohort { Style::new().bold() } else { Style::new() };
    let inactive = branch.inactive.as_ref().map_or("", |_| " (inactive)");
    let mut row = vec![
        Cell::join([
            twig.into(),
            Cell::styled(&branch.title(), &style),
            Cell::styled(inactive, &Style::new().red()),
        ]),
        format!("{:?}", branch.level).into(),
        branch.running.to_string().into(),
        branch.waiting.to_string().into(),
    ];
    let shares = if is_wide { branch.shares.iter().collect() } else { branch.main_shares() };
    if shares.is_empty() {
        return table.row(row);
    }
    for share in shares {
        let figure = |amount| Cell::from(figure(amount, &share.resource));
        row.extend([branch.label(share).into(), figure(share.used)]);
        if let Some(quota) = share.quota {
            let borrowed = if share.borrowed > Amount::ZERO { figure(share.borrowed) } else { "-".into() };
            row.extend([figure(quota), borrowed, bar(share)]);
        }
        table.row(row);
        let stem = stems(&branch.path) + if has_children { "│" } else { "" };
        row = vec![stem.into(), "".into(), "".into(), "".into()];
    }
}

/// Used, borrowed and free, told apart by shade as well as by colour.
fn bar(share: &Share) -> Cell {
    let (own, borrowed) = share.fractions().unwrap_or_default();
    let borrowed = (borrowed * BAR_WIDTH).ceil().clamp(0.0, BAR_WIDTH);
    let own = (own * BAR_WIDTH).ceil().clamp(0.0, BAR_WIDTH - borrowed);
    Cell::join([
        Cell::styled(&"█".repeat(own as usize), &Style::new().green()),
        Cell::styled(&"▓".repeat(borrowed as usize), &Style::new().yellow()),
        Cell::styled(&"░".repeat((BAR_WIDTH - own - borrowed) as usize), &Style::new().dim()),
    ])
}
