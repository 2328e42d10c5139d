//! One scrape, in Prometheus' text format.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::pod::Pod;

#[derive(Debug, Clone, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

#[derive(Debug, Clone)]
pub struct Metrics {
    pub text: String,
    pub samples: Vec<Sample>,
}

impl Metrics {
    pub fn parse(text: String) -> Result<Self> {
        let samples = (text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')))
            .map(|line| parse_sample(line).with_context(|| format!("a bad sample: {line}")))
            .collect::<Result<_>>()?;
        Ok(Self { text, samples })
    }

    /// The series called `name` that have at least these labels.
    pub fn matching(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Sample> {
        let has = |sample: &Sample, (key, value): &(&str, &str)| {
            sample.labels.get(*key).is_some_and(|found| found == value)
        };
        (self.samples.iter())
            .filter(|sample| sample.name == name && labels.iter().all(|label| has(sample, label)))
            .collect()
    }

    /// The sum of the matching series. There must be at least one.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Result<f64> {
        let samples = self.matching(name, labels);
        ensure!(!samples.is_empty(), "no series {name} with {labels:?}");
        Ok(samples.iter().map(|sample| sample.value).sum())
    }

    /// As [`Metrics::get`], for one interface of one pod.
    pub fn of(&self, pod: &Pod, name: &str, labels: &[(&str, &str)]) -> Result<f64> {
        let own =
            [("namespace", &*pod.namespace), ("pod", &pod.name), ("interface", &pod.interface)];
        self.get(name, &[&own, labels].concat())
    }
}

fn parse_sample(line: &str) -> Option<Sample> {
    let (series, value) = line.rsplit_once(' ')?;
    let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
    let mut labels = BTreeMap::new();
    while rest != "}" {
        let (key, quoted) = rest.split_once("=\"")?;
        let (mut text, mut chars) = (String::new(), quoted.chars());
        loop {
            text.push(match chars.next()? {
                '"' => break,
                '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
                plain => plain,
            });
        }
        labels.insert(key.to_owned(), text);
        rest = chars.as_str().trim_start_matches(',');
    }
    Some(Sample { name: name.to_owned(), labels, value: value.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_unescaped_and_matches_summed() {
        let text = "# HELP a b\na{x=\"1\",y=\"q\\\"} \\n\"} 2\na{x=\"1\",y=\"\"} 3\nb 1e3\n";
        let metrics = Metrics::parse(text.to_owned()).unwrap();
        assert_eq!(metrics.get("a", &[("x", "1")]).unwrap(), 5.0);
        assert_eq!(metrics.get("a", &[("y", "q\"} \n")]).unwrap(), 2.0);
        assert_eq!(metrics.get("b", &[]).unwrap(), 1000.0);
        assert!(metrics.get("a", &[("x", "2")]).is_err());
    }
}
