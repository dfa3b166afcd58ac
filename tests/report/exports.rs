//! Files appear whole or not at all, and one export's failure does not stop the others.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use cqtrace::internals::Summary;
use cqtrace::internals::{Error, ErrorKind, Result};
use cqtrace::internals::{ExportPaths, JSON_FORMAT, Outputs, Source, finalise};
use cqtrace::internals::{Op, Plan, WcField};
use cqtrace::internals::{Row, Rows, RunStatus};
use tempfile::tempdir;

use crate::made_up::{Run, plan};

const HEADER: &str = "side,connection,direction,seq,bytes,status,in_flight,batch,batch_index,batch_size,\
    scheduled_ns,posted_ns,completed_ns,nic_ticks,polled_ns,latency_ns,clock_bound_ns,rtt_ns";

fn names_in(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn open(csv: &Path, json: &Path) -> Result<Outputs> {
    Outputs::files(&ExportPaths::csv(Some(csv.into())).with(&JSON_FORMAT, json))
}

fn saved(path: &Path) -> Summary {
    Summary::from_json(&fs::read_to_string(path).unwrap()).unwrap()
}

#[test]
fn a_trace_has_the_fixed_columns_and_its_json_beside_it() {
    let (folder, mut run) = (tempdir().unwrap(), Run::new(plan(2, 10)));
    let first = &mut run.rows[0];
    (
        first.completed_ns,
        first.nic_ticks,
        first.polled_ns,
        first.latency_ns,
    ) = (None, None, Some(4990), Some(-10));
    let text = fs::read_to_string(run.save(folder.path(), "t.csv")).unwrap();
    assert_eq!(
        text.lines().take(2).collect::<Vec<_>>(),
        [HEADER, "client,0,tx,0,256,ok,0,0,0,1,,5000,,,4990,-10,,"]
    );
    assert_eq!(text.lines().count(), 81);
    assert_eq!(names_in(folder.path()), ["t.csv", "t.csv.json"]);
    let json = |summary: Summary| serde_json::to_value(summary).unwrap();
    assert_eq!(
        json(saved(&folder.path().join("t.csv.json"))),
        json(run.summary())
    );

    let mut unpacked = String::new();
    let packed = fs::File::open(run.save(folder.path(), "t.csv.gz")).unwrap();
    flate2::read::GzDecoder::new(packed)
        .read_to_string(&mut unpacked)
        .unwrap();
    assert_eq!(unpacked, text);
}

#[test]
fn extra_columns_come_last_and_only_when_they_apply() {
    let folder = tempdir().unwrap();
    let mut run = Run::new(Plan {
        op: Op::Tagged,
        wc_fields: vec![WcField::Tag, WcField::QpNum],
        ..plan(1, 1)
    });
    run.info
        .server
        .as_mut()
        .unwrap()
        .nic_clock
        .as_mut()
        .unwrap()
        .measured_hz = None;
    (run.rows[1].nic_elapsed_ns, run.rows[1].expected) = (Some(77), Some(false));
    run.rows[1].wc.set(WcField::Tag, u64::MAX);
    let text = fs::read_to_string(run.save(folder.path(), "t.csv")).unwrap();
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(
        lines[0],
        format!("{HEADER},nic_elapsed_ns,expected,wc_qp_num,wc_tag")
    );
    assert!(
        lines[2].ends_with(",77,0,,18446744073709551615"),
        "{}",
        lines[2]
    );
}

#[test]
fn an_earlier_file_is_untouched_until_the_end_and_keeps_its_mode_and_links() {
    let (folder, run) = (tempdir().unwrap(), Run::new(plan(1, 3)));
    let [real, link, json] =
        ["real.csv", "link.csv", "s.json"].map(|name| folder.path().join(name));
    fs::write(&real, "earlier").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
    symlink("real.csv", &link).unwrap();

    let exports = open(&link, &json).unwrap();
    assert_eq!(
        names_in(folder.path()),
        ["link.csv", "real.csv"],
        "a kill now would leave nothing behind"
    );
    assert_eq!(fs::read_to_string(&real).unwrap(), "earlier");
    run.export(exports).unwrap();
    assert!(link.is_symlink() && fs::read_to_string(&real).unwrap().starts_with(HEADER));
    assert_eq!(
        fs::metadata(&real).unwrap().permissions().mode() & 0o777,
        0o640
    );
}

#[test]
fn bad_paths_are_refused_before_the_run() {
    let folder = tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let refusal = |csv: &Path, json: &Path| open(csv, json).err().map(|error| error.kind());
    symlink("t.csv", at("alias")).unwrap();
    assert_eq!(refusal(&at("t.csv"), &at("alias")), Some(ErrorKind::Usage));
    assert_eq!(
        refusal(Path::new("-"), Path::new("/dev/stdout")),
        Some(ErrorKind::Usage)
    );
    assert_eq!(
        refusal(&at("missing/t.csv"), &at("s.json")),
        Some(ErrorKind::Failed)
    );
    assert_eq!(
        refusal(&at("t.csv"), folder.path()),
        Some(ErrorKind::Failed)
    );
    assert_eq!(refusal(&at("t.csv"), &at("t.csv.json")), None);
    assert_eq!(names_in(folder.path()), ["alias"]);
}

#[test]
fn a_full_disk_costs_only_its_own_export() {
    let (folder, run) = (tempdir().unwrap(), Run::new(plan(2, 1000)));
    let json = folder.path().join("s.json");
    let error = run
        .export(open(Path::new("/dev/full"), &json).unwrap())
        .unwrap_err();
    assert!(
        error
            .message()
            .starts_with("cannot write /dev/full: No space left"),
        "{error}"
    );
    assert_eq!(saved(&json).streams[3].figures.messages, Some(2000));
}

#[test]
fn a_named_pipe_is_written_as_it_is() {
    let (folder, run) = (tempdir().unwrap(), Run::new(plan(1, 1000)));
    let pipe = folder.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let reader = std::thread::spawn(move || fs::read_to_string(pipe).unwrap());
    run.save(folder.path(), "pipe");
    assert_eq!(reader.join().unwrap().lines().count(), 4001);
    assert_eq!(names_in(folder.path()), ["pipe"]);
}

#[test]
fn rows_that_break_off_leave_no_trace_and_a_failed_summary() {
    struct Broken(Vec<Row>);
    impl Rows for Broken {
        fn for_each_row(&self, visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
            self.0[..3000]
                .for_each_row(visit)
                .and(Err(Error::failed("the spool is damaged")))
        }
    }
    let (folder, run) = (tempdir().unwrap(), Run::new(plan(1, 1000)));
    let json = folder.path().join("s.json");
    let outputs = open(&folder.path().join("t.csv"), &json).unwrap();
    let error = finalise(Source::of_run(&run.info, &Broken(run.rows)), outputs)
        .result
        .unwrap_err();
    assert_eq!(error.message(), "the spool is damaged");
    assert_eq!(names_in(folder.path()), ["s.json"]);
    let summary = saved(&json);
    assert_eq!(
        (summary.status(), summary.streams[0].figures.latency_ns),
        (Some(RunStatus::Failed), None)
    );
}
