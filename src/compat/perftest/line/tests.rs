use super::*;

impl CommandLine {
    /// Parses a program's name and its arguments, with a few of cqtrace's own flags.
    pub fn of(text: &str) -> Result<Self> {
        let words: Vec<String> = text.split_whitespace().map(str::to_owned).collect();
        let own = [
            ("csv", true),
            ("html", true),
            ("verbose", false),
            ("perfetto", true),
        ]
        .map(|(name, takes_value)| OwnFlag {
            name: name.to_owned(),
            takes_value,
        });
        Self::parse(Program::named(&words[0]).unwrap(), &words[1..], &own)
    }
}

fn line(text: &str) -> CommandLine {
    CommandLine::of(text).unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn refusal(text: &str) -> String {
    let error = CommandLine::of(text).expect_err(text);
    assert!(error.remedy().is_some(), "{text}");
    error.to_string()
}

#[test]
fn every_spelling_of_getopt_long_gives_the_same_line() {
    let plain = line("ib_write_bw -F -b -d mlx5_0 -s 4096 --report_gbits node1");
    assert_eq!(
        (plain.device.as_deref(), plain.size, plain.server.as_deref()),
        (Some("mlx5_0"), Some(4096), Some("node1"))
    );
    assert!(plain.is_bidirectional && plain.reports_gigabits);
    for spelling in [
        "-Fbdmlx5_0 -s4K --report_g node1",
        "-bFd mlx5_0 node1 --size=0x1000 --report_gbit",
        "node1 --CPU --bid --ib-d mlx5_0 --siz 010000 --report_",
        "--ib-dev=other -s 1 --ib-dev=mlx5_0 -bb -s 4096 --report_gbits -- node1",
    ] {
        assert_eq!(
            line(&format!("ib_write_bw {spelling}")),
            plain,
            "{spelling}"
        );
    }
}

#[test]
fn a_value_may_start_with_a_dash_and_nothing_after_two_dashes_is_an_option() {
    assert_eq!(line("ib_write_bw -d -F").device.as_deref(), Some("-F"));
    assert_eq!(line("ib_write_bw -- -b").server.as_deref(), Some("-b"));
    assert_eq!(line("ib_read_bw -o -1").outstanding_reads, None);
    assert_eq!(line("ib_write_bw --use_cuda=").gpu, Some(Memory::Cuda(0)));
}

#[test]
fn abbreviations_are_resolved_against_all_of_perftests_options_before_cqtraces() {
    assert_eq!(line("ib_write_bw --qp 3").qps, 3);
    assert!(line("ib_write_bw --out_json").saves_json);
    assert_eq!(line("ib_write_bw --ver").inquiry, Some(Inquiry::Version));
    assert!(line("ib_write_bw --perf").warms_up);
    assert!(line("ib_write_lat --report-h").lists_sorted);
    assert_eq!(
        line("ib_write_bw --cs t.csv --verbose").own_flags,
        ["--csv=t.csv", "--verbose"]
    );
    // The other candidates are options that cqtrace lacks.
    for ambiguous in ["--si 2", "--du 2", "--tc 2", "--use_h", "--flow 2"] {
        assert!(
            refusal(&format!("ib_write_bw {ambiguous}")).contains("ambiguous"),
            "{ambiguous}"
        );
    }
}

#[test]
fn what_follows_a_number_is_ignored_with_a_remark() {
    let timed = line("ib_write_bw -D 11s");
    assert_eq!((timed.duration(), timed.margin()), (Some(11), 2));
    assert_eq!(
        timed.remarks,
        ["'s' after the number of --duration is ignored"]
    );
}

#[test]
fn each_program_has_perftests_defaults() {
    // The size, iterations, TX depth and CQ moderation in the banner and row of Debian's perftest.
    for (text, expected) in [
        ("ib_write_bw", (65_536, 5000, 128, 1)),
        ("ib_write_bw -s 8192", (8192, 5000, 128, 100)),
        ("ib_write_bw -a", (65_536, 5000, 128, 100)),
        ("ib_write_bw -s 2 -n 50", (2, 50, 50, 50)),
        ("ib_write_bw -l 8 -t 64", (65_536, 5000, 64, 8)),
        ("ib_send_bw", (65_536, 1000, 128, 1)),
        ("ib_send_bw -e", (65_536, 1000, 128, 100)),
        ("ib_send_bw -c UD", (65_536, 1000, 128, 100)),
        ("ib_read_bw -Q 500", (65_536, 1000, 128, 128)),
        ("ib_atomic_bw", (8, 1000, 128, 100)),
        ("ib_write_lat", (2, 1000, 1, 1)),
        ("ib_atomic_lat", (8, 1000, 1, 1)),
    ] {
        let it = line(text);
        let found = (
            it.size(),
            it.iterations().unwrap(),
            it.tx_depth(),
            it.cq_moderation(),
        );
        assert_eq!(found, expected, "{text}");
    }
    assert!(line("ib_write_bw -n 20000").measures_peak());
    for without_peak in ["-n 20001", "-N", "-D 2", "--run_infinitely"] {
        assert!(!line(&format!("ib_write_bw {without_peak}")).measures_peak());
    }
}

#[test]
fn a_refusal_names_what_is_wrong() {
    for (text, named) in [
        ("ib_write_bw --odp", "--odp is not supported"),
        (
            "ib_write_bw --use_data",
            "--use_data_direct is not supported",
        ),
        ("ib_send_bw -Fg", "-g (--mcg) is not supported"),
        ("ib_write_bw -c DC", "--connection cannot be 'DC'"),
        ("ib_write_bw --retry_count 3", "--retry_count cannot be '3'"),
        (
            "ib_write_bw --flow_label 1,2",
            "--flow_label cannot be '1,2'",
        ),
        ("ib_write_bw --nonsense", "no option --nonsense"),
        ("ib_write_bw -é", "no option -é"),
        ("ib_write_bw -s", "-s needs a value"),
        ("ib_write_bw --all=1", "--all takes no value"),
        ("ib_write_bw -n 4", "--iters cannot be '4'"),
        ("ib_write_bw -D soon", "--duration cannot be 'soon'"),
        ("ib_write_bw a b", "both 'a' and 'b'"),
        (
            "ib_write_lat -b",
            "--bidirectional (-b) is only for the bandwidth tests",
        ),
        ("ib_write_lat -q 2", "one QP"),
        (
            "ib_read_bw -I 64",
            "--inline_size (-I) is only for sends and writes",
        ),
        ("ib_write_bw -c UD", "only sends"),
        ("ib_write_bw -e", "-e is not available"),
        ("ib_write_bw -T 106", "only with -R"),
        ("ib_write_bw -a -D 4", "-D cannot be combined with -a"),
        ("ib_write_bw -D 4 -f 2", "margins"),
        ("ib_write_bw -l 3", "multiple of the post list"),
        ("ib_write_bw -l 10 -Q 4", "multiple of the CQ moderation"),
        ("ib_write_bw --burst_size 4", "needs a rate"),
        ("ib_write_bw --output latency", "--output"),
        (
            "ib_write_bw --use_cuda 0 --use_rocm 0",
            "both CUDA's and ROCm's",
        ),
        ("ib_write_lat --use_cuda 0", "polls its buffer"),
        ("ib_atomic_bw -a", "8 bytes"),
    ] {
        let message = refusal(text);
        assert!(message.contains(named), "{text}: {message}");
    }
}

#[test]
fn help_is_answered_before_a_later_mistake() {
    assert_eq!(
        line("ib_read_lat -h --nonsense").inquiry,
        Some(Inquiry::Help)
    );
}
