//! A manager's worker clusters.

use maud::{Markup, html};

use super::Snapshot;

pub fn section(snapshot: &Snapshot) -> Markup {
    html! {
        @if !snapshot.clusters.is_empty() {
            section #clusters {
                h2 { "Clusters" }
                table.cards {
                    thead { tr { th { "Name" } th.number { "Jobs" } th.number { "GPUs" } th.why { "State" } } }
                    tbody { @for cluster in &snapshot.clusters { tr id={ "cluster-" (cluster.name) } {
                        td.title { span.text { (cluster.name) } }
                        td.number data-label="Jobs" { (cluster.jobs) }
                        td.number data-label="GPUs" { (cluster.gpus) }
                        td.why { @if let Some(why) = &cluster.inactive { span.tag.bad { "inactive" } " " span.faint { (why) } } }
                    } } }
                }
            }
        }
    }
}
