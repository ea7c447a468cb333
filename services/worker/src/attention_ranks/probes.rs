//! The health and the metrics of a whole group, from the statuses that its ranks send.

use std::net::SocketAddr;

use baton_engine::RankStatus;
use baton_wire::Probes;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub struct GroupProbes {
    statuses: watch::Sender<Vec<RankStatus>>,
    stop: CancellationToken,
}

impl GroupProbes {
    pub fn new(ranks: usize, stop: CancellationToken) -> Self {
        Self { statuses: watch::Sender::new(vec![RankStatus::default(); ranks]), stop }
    }

    pub fn set(&self, rank: usize, status: RankStatus) {
        self.statuses.send_modify(|statuses| statuses[rank] = status);
    }

    /// Waits until every rank serves.
    pub async fn addresses(&self) -> Vec<SocketAddr> {
        let mut statuses = self.statuses.subscribe();
        let serving = statuses.wait_for(|all| all.iter().all(|status| status.address.is_some())).await;
        serving.expect("this holds the sender").iter().filter_map(|status| status.address).collect()
    }
}

impl Probes for GroupProbes {
    fn healthy(&self) -> bool {
        !self.statuses.borrow().iter().any(|status| status.is_stuck)
    }

    fn ready(&self) -> bool {
        !self.stop.is_cancelled() && self.statuses.borrow().iter().all(|status| status.is_ready)
    }

    fn metrics(&self) -> String {
        join_metrics(self.statuses.borrow().iter().map(|status| status.metrics.as_str()))
    }
}

/// Labels each rank's samples, and puts those of one metric together under one heading, as the format requires.
fn join_metrics<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let mut families: Vec<(String, String)> = Vec::new();
    for (rank, text) in texts.enumerate() {
        for family in text.split("# HELP ").skip(1) {
            let mut lines = family.lines().filter(|&line| line != "# EOF");
            let help = lines.next().unwrap_or_default();
            let (comments, samples): (Vec<&str>, Vec<&str>) = lines.partition(|line| line.starts_with('#'));
            let heading = format!("# HELP {help}\n{}\n", comments.join("\n"));
            let samples = samples.into_iter().map(|sample| with_rank(sample, rank));
            match families.iter_mut().find(|(known, _)| *known == heading) {
                Some((_, all)) => all.extend(samples),
                None => families.push((heading, samples.collect())),
            }
        }
    }
    families.into_iter().map(|(heading, samples)| heading + &samples).collect::<String>() + "# EOF\n"
}

fn with_rank(sample: &str, rank: usize) -> String {
    let (name, rest) = sample.split_at(sample.find(['{', ' ']).unwrap_or(sample.len()));
    match rest.strip_prefix('{') {
        Some(labels) => format!("{name}{{dp_rank=\"{rank}\",{labels}\n"),
        None => format!("{name}{{dp_rank=\"{rank}\"}}{rest}\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_metric_has_one_heading_and_the_samples_of_every_rank() {
        let first = "# HELP a A.\n# TYPE a gauge\na 1\n# EOF\n";
        let second = "# HELP b B.\n# TYPE b counter\nb_total{x=\"y z\"} 3\n# HELP a A.\n# TYPE a gauge\na 2\n# EOF\n";
        let joined = "# HELP a A.\n# TYPE a gauge\na{dp_rank=\"0\"} 1\na{dp_rank=\"2\"} 2\n\
                      # HELP b B.\n# TYPE b counter\nb_total{dp_rank=\"2\",x=\"y z\"} 3\n# EOF\n";
        assert_eq!(join_metrics([first, "", second].into_iter()), joined);
    }
}
