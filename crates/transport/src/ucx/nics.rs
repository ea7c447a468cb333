//! What the kernel says of this machine's RDMA NICs, and which of them are nearest to a GPU.

use std::path::Path;

pub(super) const SYSFS: &str = "/sys";

/// The names of the RDMA NICs that the kernel has, in order.
pub(super) fn kernel_nics(sysfs: &Path) -> Vec<String> {
    let nics = sysfs.join("class/infiniband").read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> = nics.map(|nic| nic.file_name().to_string_lossy().into_owned()).collect();
    names.sort_unstable();
    names
}

pub(super) fn is_efa(sysfs: &Path, nic: &str) -> bool {
    let driver = sysfs.join("class/infiniband").join(nic).join("device/driver");
    driver.read_link().is_ok_and(|driver| driver.ends_with("efa"))
}

pub(super) fn nic_of(port: &str) -> &str {
    port.split_once(':').map_or(port, |(nic, _)| nic)
}

/// The ports whose NICs are nearest to a GPU. Where the machine's layout does not tell them apart, that is all of them.
pub(super) fn nearest(ports: Vec<&str>, gpu: [usize; 3]) -> Vec<&str> {
    nearest_in(Path::new(SYSFS), ports, gpu)
}

fn nearest_in<'a>(sysfs: &Path, mut ports: Vec<&'a str>, [domain, bus, slot]: [usize; 3]) -> Vec<&'a str> {
    let gpu = sysfs.join(format!("bus/pci/devices/{domain:04x}:{bus:02x}:{slot:02x}.0"));
    let numa_node = |device: &Path| std::fs::read_to_string(device.join("numa_node")).ok();
    // A device's real path lists the bridges above it, so shared bridges are a shared prefix.
    let closeness = |port: &str| {
        let nic = sysfs.join("class/infiniband").join(nic_of(port)).join("device").canonicalize().ok()?;
        let gpu = gpu.canonicalize().ok()?;
        let shared = nic.components().zip(gpu.components()).take_while(|(ours, theirs)| ours == theirs).count();
        Some((shared, numa_node(&nic) == numa_node(&gpu)))
    };
    let best = ports.iter().map(|port| closeness(port)).max().flatten();
    ports.retain(|port| closeness(port) == best);
    ports
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::path::PathBuf;

    use super::super::{Inventory, Resource};
    use super::*;

    fn inventory(resources: &[(&str, &str)]) -> Inventory {
        let resource =
            |&(transport, device): &(&str, &str)| Resource { transport: transport.into(), device: device.into() };
        Inventory { version: [1, 22, 0], resources: resources.iter().map(resource).collect() }
    }

    /// Adds a PCI device below `devices`, which is an RDMA NIC if it has a name.
    fn plug(sysfs: &Path, path: &str, numa_node: u8, nic: Option<&str>) -> PathBuf {
        let device = sysfs.join("devices").join(path);
        let link = match nic {
            Some(nic) => sysfs.join("class/infiniband").join(nic).join("device"),
            None => sysfs.join("bus/pci/devices").join(device.file_name().unwrap()),
        };
        fs::create_dir_all(&device).unwrap();
        fs::write(device.join("numa_node"), format!("{numa_node}\n")).unwrap();
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(&device, link).unwrap();
        device
    }

    #[test]
    fn a_nic_is_named_with_or_without_its_port_and_gpu_initiated_rdma_is_no_nic() {
        let inventory = inventory(&[
            ("rc_verbs", "mlx5_1:1"),
            ("rc_mlx5", "mlx5_1:2"),
            ("rc_mlx5", "mlx5_10:1"),
            ("rc_gda", "cuda0-mlx5_1:1"),
        ]);
        assert_eq!(inventory.rdma_ports(&[]).unwrap(), ["mlx5_10:1", "mlx5_1:1", "mlx5_1:2"]);
        assert_eq!(inventory.rdma_ports(&["mlx5_1".into()]).unwrap(), ["mlx5_1:1", "mlx5_1:2"]);
        assert_eq!(inventory.rdma_ports(&["mlx5_1:2".into()]).unwrap(), ["mlx5_1:2"]);
        assert!(inventory.rdma_ports(&["mlx5".into()]).unwrap_err().to_string().contains("no RDMA device \"mlx5\""));
    }

    #[test]
    fn nics_that_cannot_be_used_are_explained() {
        let (sysfs, nothing) = (tempfile::tempdir().unwrap(), inventory(&[("tcp", "lo")]));
        let cause = |inventory: &Inventory| inventory.unusable_in(sysfs.path());
        assert_eq!(cause(&nothing), None);
        assert!(cause(&inventory(&[("srd", "rdmap0s6:1")])).unwrap().contains("EFA"));
        let nic = plug(sysfs.path(), "pci0000:00/0000:00:06.0", 0, Some("rdmap0s6"));
        assert!(cause(&nothing).unwrap().starts_with("the kernel has rdmap0s6,"));
        symlink("../../../bus/pci/drivers/efa", nic.join("driver")).unwrap();
        assert!(cause(&nothing).unwrap().contains("EFA"));
        assert_eq!(cause(&inventory(&[("rc_verbs", "mlx5_0:1"), ("srd", "rdmap0s6:1")])), None);
    }

    #[test]
    fn a_gpu_gets_the_nics_on_its_switch_or_else_on_its_socket() {
        let sysfs = tempfile::tempdir().unwrap();
        for (path, numa_node, nic) in [
            ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:1a:00.0", 0, None),
            ("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:1b:00.0", 0, Some("mlx5_0")),
            ("pci0000:10/0000:10:02.0/0000:1c:00.0", 0, Some("mlx5_1")),
            ("pci0000:80/0000:80:01.0/0000:81:00.0", 1, None),
            ("pci0000:90/0000:90:01.0/0000:91:00.0", 1, Some("mlx5_2")),
            ("pci0000:a0/0000:a0:01.0/0000:a1:00.0", 1, Some("mlx5_3")),
        ] {
            plug(sysfs.path(), path, numa_node, nic);
        }
        let ports = ["mlx5_0:1", "mlx5_1:1", "mlx5_2:1", "mlx5_3:1", "rxe0:1"];
        let nearest = |bus| nearest_in(sysfs.path(), ports.into(), [0, bus, 0]);
        assert_eq!(nearest(0x1a), ["mlx5_0:1"]);
        assert_eq!(nearest(0x81), ["mlx5_2:1", "mlx5_3:1"]);
        assert_eq!(nearest(0xff), ports);
    }
}
