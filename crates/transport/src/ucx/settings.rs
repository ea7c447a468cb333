//! The UCX settings that keep a context to one medium.

use std::ffi::CString;

use super::inventory::interface_at;
use super::{Error, Inventory, Medium};
use crate::TransportConfig;

/// Lets UCX tell CUDA memory from the host's. It carries nothing between processes, unlike `cuda_ipc`.
pub(super) const CUDA_TRANSPORT: &str = "cuda_copy";
/// Room for a message's headers, so that one piece is one segment and needs no reassembly.
const HEADER_BYTES: usize = 256;
/// Segments in a shared-memory queue.
const QUEUE_SEGMENTS: usize = 32;
/// The cards over which one link spreads its puts. UCX's own default is one.
const RAILS: usize = 2;
const OLDEST_FOR_RAILS: [u32; 3] = [1, 16, 0];

impl Medium {
    /// The most bytes that one message carries.
    pub fn message_limit(self) -> usize {
        match self {
            // One of UCX's segments, as on the other media.
            Self::Verbs => 8000,
            // A queue entry holds its length in 16 bits, and UCX does not check that a segment fits.
            Self::SharedMemory => 63 << 10,
            Self::Socket => 512 << 10,
        }
    }
}

/// The variable `UCX_{name}`, set for one context.
pub(super) struct UcxSetting {
    pub(super) name: &'static str,
    /// `None` leaves it to the environment.
    value: Option<String>,
}

impl UcxSetting {
    pub(super) fn fixed(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: Some(value.to_string()) }
    }

    /// A value that the user's own variable overrides.
    fn tuned(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: std::env::var_os(format!("UCX_{name}")).is_none().then(|| value.to_string()) }
    }

    /// UCX 1.13 wants tcp's settings without their prefix, and later versions want the prefix.
    pub(super) fn spellings(&self) -> impl Iterator<Item = (CString, CString)> {
        let short = self.name.strip_prefix("TCP_");
        let names = short.into_iter().chain([self.name]);
        names.filter_map(|name| Some((CString::new(name).ok()?, CString::new(self.value.clone()?).ok()?)))
    }
}

pub(super) fn verbs(inventory: &Inventory, devices: &[&str], with_cuda: bool) -> Vec<UcxSetting> {
    // Connections are set up over `ud`.
    let transports = inventory.resources.iter().map(|resource| resource.transport.as_str());
    let mut transports: Vec<&str> =
        transports.filter(|name| Medium::of(name) == Some(Medium::Verbs) || name.starts_with("ud_")).collect();
    transports.sort_unstable();
    transports.dedup();
    transports.extend(with_cuda.then_some(CUDA_TRANSPORT));
    let mut settings = vec![
        UcxSetting::fixed("TLS", transports.join(",")),
        UcxSetting::fixed("NET_DEVICES", devices.join(",")),
        // Every link has a worker of its own, and few messages in flight.
        UcxSetting::tuned("IB_RX_QUEUE_LEN", 256),
        // With this check UCX 1.13 hangs while connecting over a RoCE device that has an IPv4 address.
        UcxSetting::tuned("UD_ETH_DGID_CHECK", "n"),
    ];
    if devices.len() > 1 && inventory.version >= OLDEST_FOR_RAILS {
        settings.push(UcxSetting::tuned("MAX_RMA_RAILS", RAILS));
    }
    settings
}

pub(super) fn verbs_for_messages(inventory: &Inventory, config: &TransportConfig) -> Result<Vec<UcxSetting>, Error> {
    let mut settings = verbs(inventory, &inventory.rdma_ports(&config.rdma_devices)?, false);
    // Copying a segment costs less than registering it.
    settings.push(UcxSetting::tuned("ZCOPY_THRESH", "inf"));
    Ok(settings)
}

pub(super) fn shared_memory(inventory: &Inventory) -> Result<Vec<UcxSetting>, Error> {
    // `posix` comes second because containers keep /dev/shm small. `cma` would let the peer write our memory.
    let transport = ["sysv", "posix"].into_iter().find(|name| inventory.has(name));
    let transport = transport.ok_or_else(|| Error("UCX has no shared-memory transport".into()))?;
    Ok(vec![
        UcxSetting::fixed("TLS", transport),
        UcxSetting::fixed("MM_ERROR_HANDLING", "y"),
        UcxSetting::fixed("MM_SEG_SIZE", Medium::SharedMemory.message_limit() + HEADER_BYTES),
        UcxSetting::fixed("MM_FIFO_SIZE", QUEUE_SEGMENTS),
        UcxSetting::tuned("MM_RX_BUFS_GROW", QUEUE_SEGMENTS + 2),
    ])
}

pub(super) fn socket(inventory: &Inventory, config: &TransportConfig) -> Result<Vec<UcxSetting>, Error> {
    let address = if config.bind.is_unspecified() { config.advertise } else { config.bind };
    let interface = interface_at(address).filter(|name| inventory.devices(Medium::Socket).contains(&name.as_str()));
    let interface = interface.ok_or_else(|| Error(format!("UCX cannot listen on {address} alone")))?;
    let segment = Medium::Socket.message_limit() + HEADER_BYTES;
    let mut settings = vec![
        UcxSetting::fixed("TLS", "tcp"),
        UcxSetting::fixed("NET_DEVICES", interface),
        UcxSetting::fixed("TCP_AF_PRIO", if address.is_ipv4() { "inet" } else { "inet6" }),
        UcxSetting::fixed("TCP_CONN_NB", "y"),
        UcxSetting::fixed("TCP_PUT_ENABLE", "n"),
        UcxSetting::tuned("TCP_TX_SEG_SIZE", segment),
        UcxSetting::tuned("TCP_RX_SEG_SIZE", segment),
    ];
    settings.extend(config.ports.map(|ports| UcxSetting::fixed("TCP_PORT_RANGE", ports)));
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::super::Resource;
    use super::*;

    #[test]
    fn verbs_leave_out_gpu_initiated_rdma_and_use_two_cards_where_ucx_can() {
        let resources =
            ["rc_gda", "rc_mlx5", "ud_mlx5"].map(|name| Resource { transport: name.into(), device: "a:1".into() });
        let value = |name, minor, devices: &[&str]| {
            let settings = verbs(&Inventory { version: [1, minor, 0], resources: resources.to_vec() }, devices, false);
            settings.into_iter().find(|setting| setting.name == name)?.value
        };
        assert_eq!(value("TLS", 22, &["a:1"]).unwrap(), "rc_mlx5,ud_mlx5");
        assert_eq!(value("MAX_RMA_RAILS", 16, &["a:1", "b:1"]).unwrap(), "2");
        assert_eq!(value("MAX_RMA_RAILS", 13, &["a:1", "b:1"]), None);
    }
}
