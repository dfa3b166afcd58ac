//! This host's GPUs, how each NIC reaches each of them, and what is in the way of that.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::error::Error;
use crate::os::check_signals;
use crate::rdma::{Device, Gpu, GpuIdentity, PciFunction, Pd, find_gpus};
use crate::trace::survey::{
    GpuPath, GpuRegistration, GpuSurvey, Obstacle, ObstacleCode, PcieDistance,
};

struct SurveyedNic {
    name: String,
    pd: Arc<Pd>,
    pci: Option<PciFunction>,
}

/// Empty on a host without a GPU's driver, which then costs only the failed search for its library.
pub fn survey_gpus(devices: &[Arc<Device>], obstacles: &mut Vec<Obstacle>) -> Vec<GpuSurvey> {
    let mut identities = Vec::new();
    for vendor in find_gpus() {
        match vendor {
            Ok(gpus) => identities.extend(gpus),
            Err(error) => obstacles.push(Obstacle::of(ObstacleCode::GpuDriver, &error)),
        }
    }
    if identities.is_empty() {
        return Vec::new();
    }
    // A device without a PD is already among the obstacles.
    let open = |device: &Arc<Device>| {
        Some(SurveyedNic {
            name: device.name(),
            pd: Pd::new(device).ok()?,
            pci: PciFunction::of_nic(device),
        })
    };
    let nics: Vec<SurveyedNic> = devices.iter().filter_map(open).collect();
    let gpus: Vec<GpuSurvey> = (identities.into_iter())
        .map(|identity| survey_gpu(identity, &nics, obstacles))
        .collect();
    obstacles.extend(gpus.iter().filter_map(far_obstacle));
    obstacles.extend(acs_obstacle(&gpus));
    obstacles.extend(iommu_obstacle(&gpus));
    gpus
}

fn survey_gpu(
    identity: GpuIdentity,
    nics: &[SurveyedNic],
    obstacles: &mut Vec<Obstacle>,
) -> GpuSurvey {
    let any_nic = nics.first().map(|nic| &**nic.pd.device());
    let pci = PciFunction::of_gpu(&identity.pci_address, any_nic);
    let gpu = Gpu::open(identity.name, &mut check_signals)
        .map_err(|error| obstacles.push(Obstacle::of(ObstacleCode::GpuDriver, &error)))
        .ok();
    let mut failures: Vec<(Option<PcieDistance>, Error)> = Vec::new();
    let mut path_to = |nic: &SurveyedNic| {
        let pair = pci.as_ref().zip(nic.pci.as_ref());
        let distance = pair.and_then(|(gpu, nic)| gpu.distance(nic));
        let tried = gpu.as_ref().map(|gpu| gpu.try_with(&nic.pd));
        let path = GpuPath {
            device: nic.name.clone(),
            distance,
            usable: tried.as_ref().map(Result::is_ok),
            registration: tried.clone().and_then(|tried| tried.ok()?),
            acs_ports: pair.and_then(|(gpu, nic)| gpu.redirecting_ports(nic)),
            iommu: nic.pci.as_ref().is_some_and(PciFunction::is_translated),
        };
        failures.extend(tried.and_then(Result::err).map(|error| (distance, error)));
        path
    };
    let paths: Vec<GpuPath> = nics.iter().map(&mut path_to).collect();
    // Only the nearest NIC's failure is a problem, since that is the one that a job would use.
    let rank = |distance: Option<PcieDistance>| (distance.is_none(), distance);
    let usable = paths.iter().filter(|path| path.usable == Some(true));
    let nearest_usable = usable.map(|path| rank(path.distance)).min();
    if let Some((distance, error)) = failures.iter().min_by_key(|(distance, _)| rank(*distance))
        && nearest_usable.is_none_or(|usable| rank(*distance) < usable)
    {
        obstacles.push(Obstacle::of(ObstacleCode::GpuRegistration, error));
    }
    GpuSurvey {
        name: identity.name,
        model: identity.model,
        pci_address: identity.pci_address,
        numa_node: pci.and_then(|pci| pci.numa_node()),
        nics: paths,
    }
}

fn far_obstacle(gpu: &GpuSurvey) -> Option<Obstacle> {
    let usable = || gpu.nics.iter().filter(|path| path.usable == Some(true));
    let is_far = |path: &GpuPath| path.distance == Some(PcieDistance::AcrossSockets);
    (usable().next().is_some() && usable().all(is_far)).then(|| Obstacle {
        code: ObstacleCode::GpuFar,
        message: format!(
            "every NIC that can use {} is on another socket, and peer-to-peer DMA between sockets is usually slow",
            gpu.name
        ),
        remedy: "use a GPU that is near a NIC, or move a NIC to this GPU's socket".to_owned(),
    })
}

fn paths(gpus: &[GpuSurvey]) -> impl Iterator<Item = &GpuPath> {
    gpus.iter().flat_map(|gpu| &gpu.nics)
}

/// The different names in order, unless there are none.
fn listed<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    let names: BTreeSet<&str> = names.map(String::as_str).collect();
    (!names.is_empty()).then(|| Vec::from_iter(names).join(", "))
}

fn acs_obstacle(gpus: &[GpuSurvey]) -> Option<Obstacle> {
    let ports = listed(paths(gpus).flat_map(|path| path.acs_ports.iter().flatten()))?;
    Some(Obstacle {
        code: ObstacleCode::Acs,
        message: format!(
            "ACS redirects traffic between a NIC and a GPU from their PCIe switch to the CPU, at {ports}"
        ),
        remedy: "on bare metal, turn ACS off in the BIOS; a host of virtual machines needs it, with ATS on the NIC"
            .to_owned(),
    })
}

/// Translation matters where it takes traffic off a switch, and to peermem, which may hand the NIC untranslated addresses.
fn iommu_obstacle(gpus: &[GpuSurvey]) -> Option<Obstacle> {
    let matters = |path: &&GpuPath| {
        path.iommu
            && (path.distance == Some(PcieDistance::Switch)
                || path.registration == Some(GpuRegistration::Peermem))
    };
    let nics = listed(paths(gpus).filter(matters).map(|path| &path.device))?;
    Some(Obstacle {
        code: ObstacleCode::Iommu,
        message: format!(
            "an IOMMU translates the DMA of {nics}, which can slow or stop transfers with a GPU"
        ),
        remedy: "on bare metal, boot with iommu=pt".to_owned(),
    })
}
