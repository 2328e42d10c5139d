//! Labels and samples, in Prometheus's text format.

use anyhow::Result;
use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};
use weir_api::names::{IfName, NetworkName};

pub type Labels<'a> = Vec<(&'static str, &'a str)>;

/// The labels of every series about one interface of one pod.
pub fn pod_labels<'a>(
    namespace: &'a str,
    pod: &'a str,
    interface: &'a IfName,
    network: &'a NetworkName,
) -> Labels<'a> {
    vec![
        ("namespace", namespace),
        ("pod", pod),
        ("interface", interface.as_str()),
        ("network", network.as_str()),
    ]
}

pub fn with<'a>(labels: &Labels<'a>, name: &'static str, value: &'a str) -> Labels<'a> {
    [labels.as_slice(), &[(name, value)]].concat()
}

/// A scrape's text. Each family is encoded as it comes, to keep memory low.
#[derive(Default)]
pub struct Page(pub String);

impl Page {
    /// Adds a counter if the name ends in `_total`, and otherwise a gauge.
    pub fn add<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, f64)>,
    ) -> Result<()> {
        let is_counter = name.ends_with("_total");
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help(help.to_owned());
        family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
        family.set_metric(
            samples.into_iter().map(|(labels, value)| metric(&labels, value, is_counter)).collect(),
        );
        self.encode(family)
    }

    pub fn encode(&mut self, family: MetricFamily) -> Result<()> {
        if !family.get_metric().is_empty() {
            TextEncoder::new().encode_utf8(&[family], &mut self.0)?;
        }
        Ok(())
    }
}

fn metric(labels: &Labels<'_>, value: f64, is_counter: bool) -> Metric {
    let pair = |(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name((*name).to_owned());
        pair.set_value((*value).to_owned());
        pair
    };
    let mut metric = Metric::from_label(labels.iter().map(pair).collect());
    if is_counter {
        let mut counter = Counter::default();
        counter.set_value(value);
        metric.set_counter(counter);
    } else {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        metric.set_gauge(gauge);
    }
    metric
}
