//! A mesh on real NFS, where each rank sees the folder through a client with caches of its own.

use std::fs;

use crate::support::{Finished, TestBed, World};

const RANKS: usize = 3;

/// Unmounts the clients when it is dropped.
struct Mounts<'a>(&'a World);

impl Mounts<'_> {
    fn script(&self, argument: &str) -> Finished {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/lab/nfs");
        self.0.command("bash").arg(script).arg(argument).run()
    }
}

impl Drop for Mounts<'_> {
    fn drop(&mut self) {
        self.script("stop");
    }
}

/// Without a job id a rank joins only after it has seen a heartbeat, so that is tried too.
fn run_mesh(world: &World, folder: &str, job: &str) {
    let ranks: [_; RANKS] = std::array::from_fn(|rank| {
        world
            .cqtrace(&format!(
                "mesh --pattern pingpong -C 5 --wait event --timeout 30s --start-timeout 30s \
                 --out /nfs/{rank}/{folder}"
            ))
            .env("PMI_RANK", rank.to_string())
            .env("PMI_SIZE", RANKS.to_string())
            .env("PMI_JOBID", job)
            .spawn()
    });
    // The last ranks have the stale caches, and their errors say more than the first one's.
    for rank in ranks.into_iter().rev() {
        rank.finish().succeeds();
    }
    let rows = world.sheet(&format!("/nfs/export/{folder}/summary.csv"));
    assert!(rows.len() == 6 && rows.iter().all(|row| row["status"] == "complete"));
}

/// Makes every client but the first remember which of these names exist.
fn cache(paths: &[&str]) -> Vec<bool> {
    let on_client = |rank| {
        let exists = move |path| fs::exists(format!("/nfs/{rank}/{path}")).unwrap();
        paths.iter().map(exists)
    };
    (1..RANKS).flat_map(on_client).collect()
}

#[test]
#[ignore = "needs two lab hosts"]
fn a_rank_never_refuses_its_own_jobs_folder_whatever_nfs_has_cached() {
    let world = World::new();
    // The device plays no part in this.
    if world.bed == TestBed::Siw {
        return;
    }
    let mounts = Mounts(&world);
    mounts.script(&RANKS.to_string()).succeeds();

    assert!(!cache(&["out"]).contains(&true));
    run_mesh(&world, "out", "");

    // The folder is emptied on one host. The others still see `ranks`, and have learnt that `mesh.json` is missing.
    fs::remove_file("/nfs/0/out/mesh.json").unwrap();
    let stale = ["out/.", "out/ranks", "out/mesh.json"];
    for rank in 1..RANKS {
        fs::File::open(format!("/nfs/{rank}/out")).unwrap();
    }
    let before = cache(&stale);
    assert_eq!(before[..3], [true, true, false]);
    world
        .command("sh -c")
        .arg("rm -r /nfs/0/out/*")
        .run()
        .succeeds();
    assert_eq!(cache(&stale), before, "the clients are to cache names");
    run_mesh(&world, "out", "emptied");

    // The folder is moved aside on one host. On the others its name still leads to the earlier job's files.
    fs::File::open("/nfs/1")
        .and(fs::File::open("/nfs/2"))
        .unwrap();
    let before = cache(&["out/mesh.json"]);
    fs::rename("/nfs/0/out", "/nfs/0/earlier").unwrap();
    assert!(!before.contains(&false) && cache(&["out/mesh.json"]) == before);
    run_mesh(&world, "out", "moved");
}
