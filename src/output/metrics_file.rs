//! A file of metrics for node_exporter's textfile collector.

use std::path::{Path, PathBuf};

use prometheus_client::encoding::prometheus_text;
use prometheus_client::registry::Registry;

use super::OutputFile;
use super::files::OutputTarget;
use crate::error::Result;

pub struct MetricsFile {
    path: PathBuf,
    /// Each name gets the prefix `cqtrace_`, and each series a label that names the server.
    pub registry: Registry,
}

impl MetricsFile {
    /// Fails now if the file cannot be written.
    pub fn create(path: &Path, server: &str) -> Result<Self> {
        OutputFile::create(path)?;
        let label = ("server".into(), server.to_owned().into());
        Ok(Self {
            path: path.to_owned(),
            registry: Registry::with_prefix_and_labels("cqtrace", [label].into_iter()),
        })
    }

    pub fn is_stdout(&self) -> bool {
        OutputTarget::of(&self.path).is_ok_and(|target| target == OutputTarget::Stdout)
    }

    /// Replaces the file in one step, since the collector may read it at any time.
    pub fn save(&self) -> Result<()> {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("a String takes any text");
        OutputFile::save(&self.path, text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::metrics::gauge::ConstGauge;

    use super::*;

    #[test]
    fn a_servers_name_stays_one_label() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.prom");
        let mut file = MetricsFile::create(&path, "a\"} 1\nb\\").unwrap();
        file.registry.register("up", "Up", ConstGauge::new(1i64));
        file.save().unwrap();
        let text = std::fs::read_to_string(path).unwrap();
        assert_eq!(
            text.lines().last(),
            Some(r#"cqtrace_up{server="a\"} 1\nb\\"} 1"#)
        );
    }
}
