//! A UCX context, confined to one medium so that UCX can never choose a path that we cannot fence.

use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::Arc;

use baton_kv::Arena;
use baton_ucx_sys::{self as sys, Ucx};
use serde::{Deserialize, Serialize};

use super::inventory::interface_at;
use super::{Error, Inventory, Medium, bytes, check, library, locked_memory_limit, printed};
use crate::Config;

/// Room for a message's headers, so that one piece is one segment and needs no reassembly.
const HEADER_ROOM: usize = 256;
/// Segments in a shared-memory queue.
const QUEUE_SEGMENTS: usize = 32;

impl Medium {
    /// The most bytes of a page that one operation carries.
    pub fn piece_limit(self) -> usize {
        match self {
            Self::Verbs => usize::MAX,
            // A queue entry holds its length in 16 bits, and UCX does not check that a segment fits.
            Self::SharedMemory => 63 << 10,
            Self::Socket => 512 << 10,
        }
    }
}

/// What a peer needs to put into a registered arena.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub base: u64,
    pub key: Vec<u8>,
}

pub(super) struct Registration {
    pub(super) handle: sys::ucp_mem_h,
    _arena: Arc<Arena>,
}

pub struct Context {
    pub(super) ucx: &'static Ucx,
    pub(super) handle: sys::ucp_context_h,
    pub(super) registration: Option<Registration>,
    window: Option<Window>,
}

// SAFETY: the context is made with `mt_workers_shared`, under which UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// On verbs this registers the arena, and so pins all of it.
    pub fn new(medium: Medium, inventory: &Inventory, config: &Config, arena: &Arc<Arena>) -> Result<Self, Error> {
        let features = sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP;
        match medium {
            Medium::SharedMemory => Self::with_settings(features, &shared_memory_settings(inventory)?),
            Medium::Socket => Self::with_settings(features, &socket_settings(inventory, config)?),
            Medium::Verbs => {
                let settings = verbs_settings(inventory, config)?;
                let mut context = Self::with_settings(features | sys::UCP_FEATURE_RMA, &settings)?;
                context.register(arena)?;
                Ok(context)
            }
        }
    }

    /// `Some` on verbs.
    pub fn window(&self) -> Option<&Window> {
        self.window.as_ref()
    }

    pub(super) fn with_settings(features: u64, settings: &[Setting]) -> Result<Self, Error> {
        let ucx = library()?;
        let params = sys::ucp_params_t {
            field_mask: sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut common = vec![
            // The control connection watches the peer.
            Setting::fixed("KEEPALIVE_INTERVAL", "inf"),
        ];
        if features & sys::UCP_FEATURE_RMA == 0 {
            // The registration cache patches `mmap` for the whole process, and only RDMA gains from it.
            common.push(Setting::fixed("RCACHE_ENABLE", "n"));
        }
        let (mut config, mut handle) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the configuration is used between its reading and its release, and the strings outlive their calls.
        unsafe {
            check(ucx, (ucx.ucp_config_read)(ptr::null(), ptr::null(), &mut config), "read its settings")?;
            let modify = |name: &CStr, value: &CStr| (ucx.ucp_config_modify)(config, name.as_ptr(), value.as_ptr());
            let applied = common.iter().chain(settings).try_for_each(|setting| {
                let best = setting.spellings().map(|(name, value)| modify(&name, &value)).max();
                check(ucx, best.unwrap_or(sys::UCS_OK), &format!("set UCX_{}", setting.name))
            });
            let (major, minor) = sys::API_VERSION;
            let started = applied
                .and_then(|()| check(ucx, (ucx.ucp_init_version)(major, minor, &params, config, &mut handle), "start"));
            (ucx.ucp_config_release)(config);
            started?;
        }
        Ok(Self { ucx, handle, registration: None, window: None })
    }

    pub(super) fn describe(&self) -> String {
        // SAFETY: a live context and an open stream.
        printed(|stream| unsafe { (self.ucx.ucp_context_print_info)(self.handle, stream) })
    }

    fn register(&mut self, arena: &Arc<Arena>) -> Result<(), Error> {
        let ucx = self.ucx;
        let params = sys::ucp_mem_map_params_t {
            field_mask: sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH,
            address: arena.base().cast(),
            length: arena.bytes(),
            ..Default::default()
        };
        let limit = locked_memory_limit().map_or("unlimited".into(), |limit| format!("{limit} bytes"));
        let action = format!("pin the KV pool of {} bytes (the locked-memory limit is {limit})", arena.bytes());
        let (mut handle, mut packed, mut length) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the registration keeps the arena mapped, and the packed key is copied before its release.
        unsafe {
            check(ucx, (ucx.ucp_mem_map)(self.handle, &params, &mut handle), &action)?;
            self.registration = Some(Registration { handle, _arena: arena.clone() });
            check(ucx, (ucx.ucp_rkey_pack)(self.handle, handle, &mut packed, &mut length), "pack a memory key")?;
            self.window = Some(Window { base: arena.base() as u64, key: bytes(packed, length).to_vec() });
            (ucx.ucp_rkey_buffer_release)(packed);
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: workers hold the context, so none is left.
        unsafe {
            if let Some(registration) = &self.registration {
                (self.ucx.ucp_mem_unmap)(self.handle, registration.handle);
            }
            (self.ucx.ucp_cleanup)(self.handle);
        }
    }
}

/// The variable `UCX_{name}`, set for one context.
pub(super) struct Setting {
    name: &'static str,
    /// `None` leaves it to the environment.
    value: Option<String>,
}

impl Setting {
    fn fixed(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: Some(value.to_string()) }
    }

    /// A value that the user's own variable overrides.
    fn tuned(name: &'static str, value: impl ToString) -> Self {
        Self { name, value: std::env::var_os(format!("UCX_{name}")).is_none().then(|| value.to_string()) }
    }

    /// UCX 1.13 wants tcp's settings without their prefix, and later versions want the prefix.
    fn spellings(&self) -> impl Iterator<Item = (CString, CString)> {
        let short = self.name.strip_prefix("TCP_");
        let names = short.into_iter().chain([self.name]);
        names.filter_map(|name| Some((CString::new(name).ok()?, CString::new(self.value.clone()?).ok()?)))
    }
}

fn verbs_settings(inventory: &Inventory, config: &Config) -> Result<Vec<Setting>, Error> {
    let mut devices = inventory.devices(Medium::Verbs);
    if devices.is_empty() {
        return Err(Error("UCX finds no active RDMA device".into()));
    }
    // A device named without a port stands for all of its ports.
    let names = |wanted: &str, device: &str| device == wanted || device.split(':').next() == Some(wanted);
    if let Some(unknown) = config.rdma_devices.iter().find(|wanted| !devices.iter().any(|device| names(wanted, device)))
    {
        return Err(Error(format!("there is no RDMA device {unknown:?}; UCX finds {}", devices.join(", "))));
    }
    if !config.rdma_devices.is_empty() {
        devices.retain(|device| config.rdma_devices.iter().any(|wanted| names(wanted, device)));
    }
    // Connections are set up over `ud`.
    let transports = inventory.resources.iter().map(|resource| resource.transport.as_str());
    let mut transports: Vec<&str> =
        transports.filter(|name| name.starts_with("rc_") || name.starts_with("ud_")).collect();
    transports.sort_unstable();
    transports.dedup();
    Ok(vec![
        Setting::fixed("TLS", transports.join(",")),
        Setting::fixed("NET_DEVICES", devices.join(",")),
        // Every link has a worker of its own, and receives next to no messages.
        Setting::tuned("IB_RX_QUEUE_LEN", 256),
        // With this check UCX 1.13 hangs while connecting over a RoCE device that has an IPv4 address.
        Setting::tuned("UD_ETH_DGID_CHECK", "n"),
    ])
}

fn shared_memory_settings(inventory: &Inventory) -> Result<Vec<Setting>, Error> {
    // `posix` comes second because containers keep /dev/shm small. `cma` would let the peer write our memory.
    let has = |name: &str| inventory.resources.iter().any(|resource| resource.transport == name);
    let transport = ["sysv", "posix"].into_iter().find(|name| has(name));
    let transport = transport.ok_or_else(|| Error("UCX has no shared-memory transport".into()))?;
    Ok(vec![
        Setting::fixed("TLS", transport),
        Setting::fixed("MM_ERROR_HANDLING", "y"),
        Setting::fixed("MM_SEG_SIZE", Medium::SharedMemory.piece_limit() + HEADER_ROOM),
        Setting::fixed("MM_FIFO_SIZE", QUEUE_SEGMENTS),
        Setting::tuned("MM_RX_BUFS_GROW", QUEUE_SEGMENTS + 2),
    ])
}

fn socket_settings(inventory: &Inventory, config: &Config) -> Result<Vec<Setting>, Error> {
    let address = if config.bind.is_unspecified() { config.advertise } else { config.bind };
    let interface = interface_at(address).filter(|name| inventory.devices(Medium::Socket).contains(&name.as_str()));
    let interface = interface.ok_or_else(|| Error(format!("UCX cannot listen on {address} alone")))?;
    let segment = Medium::Socket.piece_limit() + HEADER_ROOM;
    let mut settings = vec![
        Setting::fixed("TLS", "tcp"),
        Setting::fixed("NET_DEVICES", interface),
        Setting::fixed("TCP_AF_PRIO", if address.is_ipv4() { "inet" } else { "inet6" }),
        Setting::fixed("TCP_CONN_NB", "y"),
        Setting::fixed("TCP_PUT_ENABLE", "n"),
        Setting::tuned("TCP_TX_SEG_SIZE", segment),
        Setting::tuned("TCP_RX_SEG_SIZE", segment),
    ];
    settings.extend(config.ports.map(|ports| Setting::fixed("TCP_PORT_RANGE", ports)));
    Ok(settings)
}
