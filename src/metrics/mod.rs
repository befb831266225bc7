//! Prometheus series, made when they are first given a value.

pub mod names;

use std::collections::BTreeMap;

use prometheus::core::Collector;
use prometheus::proto::{LabelPair, MetricFamily};
use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts};

use crate::model::LocalQueueId;

pub struct Metric {
    pub name: &'static str,
    pub help: &'static str,
    pub form: Form,
}

pub enum Form {
    Counter,
    Gauge,
    Histogram(&'static [f64]),
}

pub type Labels<'a> = [(&'a str, &'a str)];

enum Series {
    Counter(CounterVec),
    Gauge(GaugeVec),
    Histogram(HistogramVec),
}

pub struct Registry {
    /// The `replica_role` of Kueue's metrics.
    role: &'static str,
    /// With the names of their labels, in order.
    series: BTreeMap<String, (Vec<String>, Series)>,
}

impl Registry {
    pub fn new(role: &'static str) -> Self {
        Self { role, series: BTreeMap::new() }
    }

    /// An empty registry, for gauges that are read afresh at each scrape.
    pub fn blank(&self) -> Self {
        Self::new(self.role)
    }

    /// Adds to a counter or a gauge, or gives a histogram a sample. A metric's labels never vary.
    pub fn add(&mut self, metric: &Metric, labels: &Labels, value: f64) {
        self.add_as(metric.name, metric, labels, value);
    }

    /// Adds to the LocalQueue twin of a ClusterQueue's metric.
    pub fn add_local(&mut self, metric: &Metric, queue: &LocalQueueId, more: &Labels, value: f64) {
        let (project, stem) = metric.name.split_once('_').unwrap_or_default();
        let stem = stem.trim_start_matches("cluster_queue_");
        let labels = [&[("name", &*queue.name), ("namespace", &*queue.namespace)], more].concat();
        self.add_as(&format!("{project}_local_queue_{stem}"), metric, &labels, value);
    }

    fn add_as(&mut self, name: &str, metric: &Metric, labels: &Labels, value: f64) {
        let (keys, values): (Vec<&str>, Vec<&str>) = labels.iter().copied().unzip();
        if !self.series.contains_key(name) {
            let series = self.create(name, metric, &keys).expect("metric and label names are constants");
            self.series.insert(name.into(), (keys.into_iter().map(String::from).collect(), series));
        }
        match &self.series[name].1 {
            Series::Counter(all) => all.with_label_values(&values).inc_by(value.max(0.0)),
            Series::Gauge(all) => all.with_label_values(&values).add(value),
            Series::Histogram(all) => all.with_label_values(&values).observe(value.max(0.0)),
        }
    }

    fn create(&self, name: &str, metric: &Metric, keys: &[&str]) -> prometheus::Result<Series> {
        let mut opts = Opts::new(name, metric.help);
        if name.starts_with("kueue_") {
            opts = opts.const_label("replica_role", self.role);
        }
        Ok(match metric.form {
            Form::Counter => Series::Counter(CounterVec::new(opts, keys)?),
            Form::Gauge => Series::Gauge(GaugeVec::new(opts, keys)?),
            Form::Histogram(buckets) => {
                Series::Histogram(HistogramVec::new(HistogramOpts::from(opts).buckets(buckets.into()), keys)?)
            }
        })
    }

    /// Removes the series whose labels name something that is gone.
    pub fn retain(&mut self, exists: impl Fn(&Labels) -> bool) {
        for (keys, series) in self.series.values() {
            for each in series.collect().iter().flat_map(MetricFamily::get_metric) {
                let value_of = |key: &str| {
                    each.get_label().iter().find(|pair| pair.name() == key).map_or("", LabelPair::value)
                };
                let labels: Vec<(&str, &str)> =
                    keys.iter().map(|key| (key.as_str(), value_of(key))).collect();
                if !exists(&labels) {
                    series.remove(&labels.iter().map(|(_, value)| *value).collect::<Vec<_>>());
                }
            }
        }
    }

    pub fn collect(&self) -> impl Iterator<Item = MetricFamily> {
        self.series
            .values()
            .flat_map(|(_, series)| series.collect())
            .filter(|family| !family.get_metric().is_empty())
    }
}

impl Series {
    fn collect(&self) -> Vec<MetricFamily> {
        match self {
            Self::Counter(all) => all.collect(),
            Self::Gauge(all) => all.collect(),
            Self::Histogram(all) => all.collect(),
        }
    }

    fn remove(&self, values: &[&str]) {
        // The only failure is a series that is already gone.
        let _ = match self {
            Self::Counter(all) => all.remove_label_values(values),
            Self::Gauge(all) => all.remove_label_values(values),
            Self::Histogram(all) => all.remove_label_values(values),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(registry: &Registry) -> String {
        prometheus::TextEncoder.encode_to_string(&registry.collect().collect::<Vec<_>>()).unwrap()
    }

    #[test]
    fn a_twin_has_kueues_name_and_a_label_stays_text() {
        let mut registry = Registry::new("leader");
        let queue = LocalQueueId { namespace: "team".into(), name: "a\"b\n".into() };
        registry.add_local(&names::RESOURCE_USAGE, &queue, &[], 8.0);
        let line =
            r#"kueue_local_queue_resource_usage{name="a\"b\n",namespace="team",replica_role="leader"} 8"#;
        assert!(text(&registry).contains(line), "{}", text(&registry));
    }

    #[test]
    fn only_the_series_of_what_is_gone_are_removed() {
        let mut registry = Registry::new("leader");
        for queue in ["kept", "gone"] {
            registry.add(&names::ADMISSION_WAIT, &[("cluster_queue", queue), ("priority_class", "")], 3.0);
        }
        registry.retain(|labels| labels[0] != ("cluster_queue", "gone"));
        assert!(text(&registry).contains("kept") && !text(&registry).contains("gone"));
    }
}
