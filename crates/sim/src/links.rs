//! The connections between routers and nodes. Each direction of each keeps its order.

use std::ops::Index;
use std::time::Duration;

use baton_protocol::Report;
use baton_sched::{ConnectionId, WorkerInput};

use crate::network::{NodeMessage, SimEvent, SimNetwork};

pub struct SimLink {
    pub router: usize,
    pub node: usize,
    pub is_broken: bool,
    last_message: Duration,
    last_report: Duration,
}

/// Every connection that there has been.
#[derive(Default)]
pub struct SimLinks(Vec<SimLink>);

impl Index<usize> for SimLinks {
    type Output = SimLink;

    fn index(&self, link: usize) -> &SimLink {
        &self.0[link]
    }
}

impl SimLinks {
    pub fn connect(&mut self, router: usize, node: usize, network: &mut SimNetwork) {
        let link = self.0.len();
        self.0.push(SimLink {
            router,
            node,
            is_broken: false,
            last_message: Duration::ZERO,
            last_report: Duration::ZERO,
        });
        self.send(link, NodeMessage::Input(WorkerInput::Connected(ConnectionId(link as u64))), network);
    }

    /// The node hears of it after whatever was sent before.
    pub fn sever(&mut self, link: usize, network: &mut SimNetwork) {
        self.0[link].is_broken = true;
        self.send(link, NodeMessage::Input(WorkerInput::Disconnected(ConnectionId(link as u64))), network);
    }

    pub fn of_node(&self, node: usize) -> impl Iterator<Item = usize> {
        (0..self.0.len()).filter(move |&link| self.0[link].node == node)
    }

    pub fn send(&mut self, link: usize, message: NodeMessage, network: &mut SimNetwork) {
        let SimLink { node, last_message, .. } = &mut self.0[link];
        *last_message = (network.now() + network.delay()).max(*last_message);
        network.timeline.at(*last_message, SimEvent::Message { node: *node, message });
    }

    pub fn report(&mut self, link: usize, report: Report, network: &mut SimNetwork) {
        let last_report = &mut self.0[link].last_report;
        *last_report = (network.now() + network.delay()).max(*last_report);
        network.timeline.at(*last_report, SimEvent::Report { link, report: Box::new(report) });
    }
}
