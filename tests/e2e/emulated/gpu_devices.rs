//! `cqtrace devices` on hosts with GPUs: the stand-in drivers, and a sysfs made by the test.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::gpus::{CUDA, GpuWorld, ROCM};
use crate::support::{Command, World};

/// Each is a path below `devices`, and a NUMA node. Nodes 0 and 1 are on one socket.
const NIC: (&str, i32) = (
    "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0",
    0,
);
const GPUS: [(&str, i32); 6] = [
    (
        "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:08.0/0000:04:00.0",
        0,
    ),
    ("pci0000:00/0000:00:02.0/0000:05:00.0", 0),
    ("pci0000:20/0000:20:01.0/0000:21:00.0", 0),
    ("pci0000:40/0000:40:01.0/0000:41:00.0", 1),
    ("pci0000:80/0000:80:01.0/0000:8a:00.0", 2),
    ("pci0000:c0/0000:c0:01.0/0000:c1:00.0", -1),
];

fn address(path: &str) -> &str {
    path.rsplit('/').next().unwrap()
}

struct GpuHost(GpuWorld);

impl GpuHost {
    fn new(libraries: &[&str]) -> Self {
        let host = Self(GpuWorld::with(World::emulated(), libraries));
        for (path, node) in GPUS.into_iter().chain([NIC]) {
            host.write(&format!("devices/{path}/numa_node"), format!("{node}\n"));
            host.link(&format!("bus/pci/devices/{}", address(path)), path);
        }
        host.link("class/infiniband/nic/device", NIC.0);
        for (node, socket) in [0, 0, 1].into_iter().enumerate() {
            let cpu = 4 * node;
            host.write(
                &format!("devices/system/node/node{node}/cpulist"),
                format!("{cpu}-{}\n", cpu + 3),
            );
            host.write(
                &format!("devices/system/cpu/cpu{cpu}/topology/physical_package_id"),
                format!("{socket}\n"),
            );
        }
        host
    }

    /// A path in sysfs, whose folder exists.
    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.0.path("sys").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn link(&self, name: &str, device: &str) {
        symlink(self.path(&format!("devices/{device}")), self.path(name)).unwrap();
    }

    /// Gives the switch port above a device this much configuration space: AER at 0x100, and ACS at 0x148.
    fn set_acs(&self, device: &str, control: u8, readable_bytes: usize) {
        let mut config = [0; 4096];
        config[0x100..0x104].copy_from_slice(&0x1481_0001_u32.to_le_bytes());
        config[0x148..0x150].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, control, 0]);
        self.write(
            &format!("devices/{device}/../config"),
            &config[..readable_bytes],
        );
    }

    fn devices(&self, flags: &str, settings: &str) -> Command {
        let bus_ids = GPUS.map(|(path, _)| address(path).to_uppercase()).join(",");
        let settings = format!("STAND_IN_GPU_BUS_IDS={bus_ids} {settings}");
        let command = self.0.0.cqtrace(&format!("devices {flags}"));
        (self.0.equip(command, "log", &settings)).nic("SYSFS", self.path("class/infiniband/nic"))
    }

    fn survey(&self, settings: &str) -> Value {
        serde_json::from_str(&self.devices("--json", settings).run().succeeds().stdout).unwrap()
    }
}

/// The messages of the obstacles with this code.
fn obstacles<'a>(survey: &'a Value, code: &str) -> Vec<&'a str> {
    let all = survey["obstacles"].as_array().unwrap().iter();
    all.filter(|obstacle| obstacle["code"] == code)
        .map(|obstacle| obstacle["message"].as_str().unwrap())
        .collect()
}

#[test]
fn each_gpu_has_its_distance_from_the_nic_and_only_the_farthest_is_a_problem() {
    let host = GpuHost::new(CUDA);
    let survey = host.survey("");
    let gpus = survey["gpus"].as_array().unwrap();
    let distances: Value = gpus
        .iter()
        .map(|gpu| gpu["nics"][0]["distance"].clone())
        .collect();
    assert_eq!(
        distances,
        json!([
            "switch",
            "host-bridge",
            "numa-node",
            "socket",
            "across-sockets",
            null
        ])
    );
    assert_eq!(
        gpus[4],
        json!({
            "name": "cuda:4", "model": "Stand-in CUDA GPU", "pci_address": "0000:8a:00.0", "numa_node": 2,
            "nics": [{
                "device": "emulated_mlx5", "distance": "across-sockets", "usable": true,
                "registration": "dma-buf", "acs_ports": null, "iommu": false,
            }],
        })
    );
    assert!(matches!(obstacles(&survey, "gpu-far")[..], [far] if far.contains("cuda:4")));
    assert!(host.0.holds_nothing("log"));
    host.devices("", "").run().succeeds().prints(&[
        "Stand-in CUDA GPU at 0000:8a:00.0, NUMA node 2",
        "across sockets; dma-buf",
        "same PCIe switch (only root can see whether ACS is on); dma-buf",
    ]);
}

#[test]
fn acs_and_the_iommu_are_named_only_when_they_are_seen_to_be_on() {
    let host = GpuHost::new(ROCM);
    // 0x1d has both redirects, and 0x11 neither. An ordinary user can read 64 bytes.
    for (control, readable_bytes, iommu, ports) in [
        (0x1d, 4096, "DMA-FQ", json!(["0000:02:08.0"])),
        (0x11, 4096, "identity", json!([])),
        (0x1d, 64, "identity", json!(null)),
    ] {
        host.set_acs(NIC.0, 0, readable_bytes);
        host.set_acs(GPUS[0].0, control, readable_bytes);
        host.write(
            &format!("devices/{}/iommu_group/type", NIC.0),
            format!("{iommu}\n"),
        );
        let survey = host.survey("");
        assert_eq!(survey["gpus"][0]["nics"][0]["acs_ports"], ports);
        for (code, culprit) in [("acs", "0000:02:08.0"), ("iommu", "emulated_mlx5")] {
            let found = obstacles(&survey, code);
            assert_eq!(found.len(), usize::from(iommu != "identity"), "{code}");
            assert!(found.iter().all(|message| message.contains(culprit)));
        }
    }
}

#[test]
fn a_gpu_that_no_nic_can_register_and_a_broken_driver_are_problems() {
    let host = GpuHost::new(CUDA);
    let survey = host.survey("STAND_IN_GPU_NO_DMABUF=1 STAND_IN_GPU_BUS_IDS=0000:04:00.0");
    assert_eq!(survey["gpus"][0]["nics"][0]["usable"], false);
    let found = obstacles(&survey, "gpu-registration");
    assert!(
        matches!(found[..], [both] if both.contains("by dma-buf") && both.contains("by peermem"))
    );

    let survey = host.survey("STAND_IN_GPU_FAIL=cuInit:1");
    assert_eq!(
        obstacles(&survey, "gpu-driver"),
        ["cuInit failed with CUDA_ERROR_UNKNOWN"]
    );
    let survey = host.survey("STAND_IN_GPU_FAIL=cuDevicePrimaryCtxRetain:6");
    assert_eq!(survey["gpus"][5]["nics"][0]["usable"], json!(null));
    assert!(matches!(obstacles(&survey, "gpu-driver")[..], [one] if one.starts_with("cuda:5: ")));
}

#[test]
fn a_host_whose_drivers_see_no_gpu_says_nothing_about_gpus() {
    let host = GpuHost::new(&[CUDA, ROCM].concat());
    for flags in ["", "--json"] {
        let shown = host
            .devices(flags, "STAND_IN_GPU_BUS_IDS=")
            .run()
            .succeeds()
            .stdout;
        assert!(
            shown.contains("emulated_mlx5") && !shown.to_lowercase().contains("gpu"),
            "{shown}"
        );
    }
}
