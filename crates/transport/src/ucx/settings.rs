//! Starts UCX contexts, with the settings that keep each to one medium.

use std::sync::Arc;

use baton_kv::KvMemory;

use super::context::UcxSetting;
use super::inventory::interface_at;
use super::nics::nearest;
use super::{Error, Inventory, Medium, UcxContext, locked_memory_limit, sys};
use crate::TransportConfig;

/// This transport lets UCX tell CUDA memory from the host's. It carries nothing between processes, unlike `cuda_ipc`.
const CUDA_TRANSPORT: &str = "cuda_copy";
/// A segment has this much space for a message's headers, so that one piece is one segment and needs no reassembly.
const HEADER_BYTES: usize = 256;
/// The number of segments in a shared-memory queue.
const QUEUE_SEGMENTS: usize = 32;
/// The number of NICs over which one link spreads its puts. UCX's own default is one.
const RAILS: usize = 2;
const OLDEST_FOR_RAILS: [u32; 3] = [1, 16, 0];
/// The first version that can be asked which NICs reach CUDA memory.
const OLDEST_FOR_CUDA: [u32; 3] = [1, 14, 0];

/// Starts a context that carries only active messages.
pub fn message_context(medium: Medium, inventory: &Inventory, config: &TransportConfig) -> Result<UcxContext, Error> {
    let settings = match medium {
        Medium::SharedMemory => shared_memory(inventory)?,
        Medium::Socket => socket(inventory, config)?,
        Medium::Verbs => verbs_for_messages(inventory, config)?,
    };
    UcxContext::with_settings(sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP, &settings)
}

/// Starts a context on verbs. It registers the pages, unless they are on a GPU that the NICs cannot reach.
pub(crate) fn put_context(
    inventory: &Inventory,
    config: &TransportConfig,
    memory: &Arc<KvMemory>,
) -> Result<UcxContext, Error> {
    let mut nics = inventory.rdma_ports(&config.rdma_devices)?;
    // NICs that were named are all used, since a fabric may join only the NICs of one rail.
    if let Some(device) = memory.device()
        && config.rdma_devices.is_empty()
    {
        nics = nearest(nics, device.pci_address()?);
    }
    tracing::info!(nics = %nics.join(","), "chose RDMA NICs");
    let knows_cuda = inventory.version >= OLDEST_FOR_CUDA && inventory.has(CUDA_TRANSPORT);
    let features = sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP | sys::UCP_FEATURE_RMA;
    let settings = verbs(inventory, &nics, knows_cuda && memory.device().is_some());
    let mut context = UcxContext::with_settings(features, &settings)?;

    let Some(device) = memory.device() else {
        let limit = locked_memory_limit().map_or("unlimited".into(), |limit| format!("{limit} bytes"));
        let action = format!("pin the KV pool of {} bytes (the locked-memory limit is {limit})", memory.bytes());
        return context.register_pages(memory, &action).map(|()| context);
    };
    let reach = if knows_cuda {
        context.check_reach(device.as_ref(), &nics)
    } else {
        Err(Error("GPUDirect needs UCX 1.14 or later, built with CUDA".into()))
    };
    if let Err(reason) = reach.and_then(|()| context.register_pages(memory, "register the GPU's KV pool")) {
        tracing::info!("RDMA will pass pages through host memory: {reason}");
    }
    Ok(context)
}

fn verbs(inventory: &Inventory, devices: &[&str], with_cuda: bool) -> Vec<UcxSetting> {
    // Connections are set up over `ud`.
    let transports = inventory.resources.iter().map(|resource| resource.transport.as_str());
    let mut transports: Vec<&str> =
        transports.filter(|name| Medium::of(name) == Some(Medium::Verbs) || name.starts_with("ud_")).collect();
    transports.sort_unstable();
    transports.dedup();
    if with_cuda {
        transports.push(CUDA_TRANSPORT);
    }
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

fn verbs_for_messages(inventory: &Inventory, config: &TransportConfig) -> Result<Vec<UcxSetting>, Error> {
    let mut settings = verbs(inventory, &inventory.rdma_ports(&config.rdma_devices)?, false);
    // Copying a segment costs less than registering it.
    settings.push(UcxSetting::tuned("ZCOPY_THRESH", "inf"));
    Ok(settings)
}

fn shared_memory(inventory: &Inventory) -> Result<Vec<UcxSetting>, Error> {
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

fn socket(inventory: &Inventory, config: &TransportConfig) -> Result<Vec<UcxSetting>, Error> {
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
    fn verbs_leave_out_gpu_initiated_rdma_and_use_two_nics_where_ucx_can() {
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
