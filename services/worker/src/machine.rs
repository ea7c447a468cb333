//! What the machine or container offers: an address and cores.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use anyhow::{Context, Result};

/// The address that peers should dial. The routes to the `known` URLs show which interface faces the cluster.
pub fn advertised(
    given: Option<&str>,
    listening: SocketAddr,
    known: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<SocketAddr> {
    if let Some(given) = given {
        let bare = given.trim_start_matches('[').trim_end_matches(']');
        let mut found = given.to_socket_addrs().or_else(|_| (bare, listening.port()).to_socket_addrs());
        let fits = |address: &SocketAddr| address.is_ipv4() || listening.is_ipv6();
        return match (bare.parse::<IpAddr>(), &mut found) {
            (Ok(ip), _) => Ok((ip, listening.port()).into()),
            (_, found) => found.as_mut().ok().and_then(|found| found.find(fits)).with_context(|| {
                format!("--advertise {given:?} is not an address or a known host that --host {} serves", listening.ip())
            }),
        };
    }
    if !listening.ip().is_unspecified() {
        return Ok(listening);
    }
    let facing = known.into_iter().flat_map(|url| resolve(url.as_ref())).filter_map(|target| {
        // Connecting a UDP socket picks a route and sends nothing.
        let socket = UdpSocket::bind((listening.ip(), 0)).ok()?;
        socket.connect(target).ok()?;
        Some(socket.local_addr().ok()?.ip().to_canonical())
    });
    let ip = most_reachable(facing)
        .with_context(|| format!("with --host {}, --advertise must say how to reach this worker", listening.ip()))?;
    Ok((ip, listening.port()).into())
}

fn resolve(url: &str) -> Vec<SocketAddr> {
    let authority = url.split_once("://").map_or(url, |(_, rest)| rest).trim_end_matches('/');
    authority.to_socket_addrs().into_iter().flatten().collect()
}

/// Debian maps a machine's own name to 127.0.1.1, so the route to an etcd member on this machine says nothing.
fn most_reachable(addresses: impl Iterator<Item = IpAddr>) -> Option<IpAddr> {
    addresses.min_by_key(IpAddr::is_loopback)
}

/// The cores that this process may use, which a container's CPU quota lowers.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advertise(given: Option<&str>, listening: &str, etcd: Option<&str>) -> Option<String> {
        advertised(given, listening.parse().unwrap(), etcd).ok().map(|address| address.to_string())
    }

    #[test]
    fn the_advertised_address_is_one_that_peers_can_dial() {
        assert_eq!(advertise(None, "127.0.0.1:7", None).unwrap(), "127.0.0.1:7");
        assert_eq!(advertise(Some("127.0.0.2"), "0.0.0.0:7", None).unwrap(), "127.0.0.2:7");
        assert_eq!(advertise(Some("127.0.0.2:9"), "0.0.0.0:7", None).unwrap(), "127.0.0.2:9");
        assert_eq!(advertise(Some("::1"), "[::]:7", None).unwrap(), "[::1]:7");
        assert_eq!(advertise(Some("[::1]"), "[::]:7", None).unwrap(), "[::1]:7");
        assert_eq!(advertise(Some("[::1]:9"), "[::]:7", None).unwrap(), "[::1]:9");
        assert_eq!(advertise(Some("localhost"), "0.0.0.0:7", None).unwrap(), "127.0.0.1:7");
        assert_eq!(advertise(None, "0.0.0.0:7", Some("http://127.0.0.1:2379/")).unwrap(), "127.0.0.1:7");
        assert_eq!(advertise(None, "0.0.0.0:7", None), None);
    }

    #[test]
    fn every_url_is_tried_and_loopback_is_the_last_resort() {
        let found = advertised(None, "0.0.0.0:7".parse().unwrap(), ["http://[::1]:2379", "http://127.0.1.1:2379"]);
        assert_eq!(found.unwrap().to_string(), "127.0.0.1:7");
        let routes = ["127.0.0.1", "192.0.2.1", "192.0.2.2"].map(|ip| ip.parse().unwrap());
        assert_eq!(most_reachable(routes.into_iter()), Some(routes[1]));
    }
}
