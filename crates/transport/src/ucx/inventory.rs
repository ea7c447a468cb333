//! What UCX can do on this machine.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::ptr;

use rustix::process::{Resource as Limit, getrlimit};

use super::nics::{SYSFS, is_efa, kernel_nics, nic_of};
use super::{Error, Medium, UcxContext, library, sys};

/// One transport on one device, such as `rc_verbs` on `mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    pub transport: String,
    pub device: String,
}

impl Resource {
    /// Returns `None` for a transport that carries no pages.
    pub fn medium(&self) -> Option<Medium> {
        Medium::of(&self.transport)
    }
}

#[derive(Clone, Debug)]
pub struct Inventory {
    /// UCX's major, minor and release numbers.
    pub version: [u32; 3],
    /// The resources that `UCX_TLS` and `UCX_NET_DEVICES` allow.
    pub resources: Vec<Resource>,
}

impl Inventory {
    /// Loads UCX and asks what it has. This opens no port.
    pub fn take() -> Result<Self, Error> {
        let description = UcxContext::with_settings(sys::UCP_FEATURE_AM, &[])?.describe();
        Ok(Self { version: library()?.version(), resources: parse_resources(&description) })
    }

    pub(super) fn has(&self, transport: &str) -> bool {
        self.resources.iter().any(|resource| resource.transport == transport)
    }

    /// The names of the devices that offer `medium`, each once.
    pub fn devices(&self, medium: Medium) -> Vec<&str> {
        let offering = self.resources.iter().filter(|resource| resource.medium() == Some(medium));
        let mut devices: Vec<&str> = offering.map(|resource| resource.device.as_str()).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    /// The ports that `named` asks for, such as `mlx5_0:1`. A NIC's name stands for all its ports, and an empty list
    /// for all NICs.
    pub fn rdma_ports(&self, named: &[String]) -> Result<Vec<&str>, Error> {
        let mut ports = self.devices(Medium::Verbs);
        if ports.is_empty() {
            let cause = self.unusable_rdma().map(|cause| format!(": {cause}")).unwrap_or_default();
            return Err(Error(format!("UCX finds no active RDMA device{cause}")));
        }
        let names = |name: &str, port: &str| port == name || nic_of(port) == name;
        if let Some(unknown) = named.iter().find(|name| !ports.iter().any(|port| names(name, port))) {
            return Err(Error(format!("there is no RDMA device {unknown:?}; UCX finds {}", ports.join(", "))));
        }
        ports.retain(|port| named.is_empty() || named.iter().any(|name| names(name, port)));
        Ok(ports)
    }

    /// Why this machine's RDMA NICs carry no pages, if it has some and none does.
    pub fn unusable_rdma(&self) -> Option<String> {
        self.unusable_in(Path::new(SYSFS))
    }

    pub(super) fn unusable_in(&self, sysfs: &Path) -> Option<String> {
        if !self.devices(Medium::Verbs).is_empty() {
            return None;
        }
        let names = kernel_nics(sysfs);
        // UCX before 1.19 does not list `srd`.
        if self.has("srd") || names.iter().any(|nic| is_efa(sysfs, nic)) {
            return Some("AWS's EFA offers SRD, and Baton needs reliable connections (RC)".into());
        }
        if names.is_empty() {
            return None;
        }
        Some(format!(
            "the kernel has {}, which needs an active port, its verbs library, /dev/infiniband, and on RoCE an \
                 interface on the NIC",
            names.join(", ")
        ))
    }
}

/// The bytes that this process may pin, or `None` if there is no limit. For RDMA they must cover the KV pool.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Limit::Memlock).current
}

/// Reads lines such as `#  resource 1  :  md 1  dev 1  flags -- tcp/lo`.
fn parse_resources(description: &str) -> Vec<Resource> {
    let lines = description.lines().filter(|line| line.split_whitespace().nth(1) == Some("resource"));
    lines
        .filter_map(|line| line.split_whitespace().find_map(|word| word.split_once('/')))
        .map(|(transport, device)| Resource { transport: transport.into(), device: device.into() })
        .collect()
}

/// The interface on which UCX would listen at `address` and nowhere else. UCX takes an interface's first address of a
/// family, so any other address has none; nor has `::1`, which UCX skips.
pub(super) fn interface_at(address: IpAddr) -> Option<String> {
    let mut interfaces = interface_addresses();
    interfaces.retain(|(_, other)| match other {
        IpAddr::V4(_) => address.is_ipv4(),
        IpAddr::V6(other) => address.is_ipv6() && !other.is_unicast_link_local() && !other.is_loopback(),
    });
    let position = interfaces.iter().position(|(_, other)| *other == address)?;
    let name = &interfaces[position].0;
    interfaces[..position].iter().all(|(earlier, _)| earlier != name).then(|| name.clone())
}

fn interface_addresses() -> Vec<(String, IpAddr)> {
    let mut found = Vec::new();
    let mut list = ptr::null_mut();
    // SAFETY: the list is valid until it is freed, and each address has the type that its family names.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return found;
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let address = match entry.ifa_addr.as_ref().map(|address| i32::from(address.sa_family)) {
                Some(libc::AF_INET) => {
                    Ipv4Addr::from((*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes()).into()
                }
                Some(libc::AF_INET6) => IpAddr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr),
                _ => continue,
            };
            found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), address));
        }
        libc::freeifaddrs(list);
    }
    found
}
