//! Instructions for each write, by function: those of a long run under callgrind, less a short one's.

use crate::callgrind::{self, Counts};
use crate::environment::{Environment, Wrappers};
use crate::figure::{Figure, Series};
use crate::rates::MANY_CONNECTIONS;
use crate::report::Report;
use crate::{Result, Scale};

const LOG: &str = "client-log";

pub fn measure(environment: &Environment, scale: &Scale, report: &mut Report) -> Result<()> {
    let [short, long] = scale.under_callgrind;
    let per_write = |mark: &str, run: &dyn Fn(u64) -> Result<()>| -> Result<Counts> {
        let counts = |count| {
            run(count)?;
            Counts::parse(&environment.take_thread_log(LOG, mark)?)
        };
        Ok(counts(long)?.per_extra_message(&counts(short)?, long - short))
    };
    let cqtrace = |connections: u64, flags: &str| {
        per_write(callgrind::LOOP, &|count| {
            let flags = format!(
                "--op write -c {connections} -C {} {flags}",
                count / connections
            );
            let wrappers = Wrappers::client(&callgrind::in_loop(LOG));
            environment.stream(&flags, &wrappers).map(drop)
        })
    };

    report.section("Instructions for each write, in the tool and libmlx5");
    for &post_list in scale.profiled_post_lists {
        // Debian's perftest has no symbols, so all of it is counted.
        let name = format!("ib_write_bw -Q 1 -l {post_list}");
        let perftest = per_write("events:", &|count| {
            let flags = format!("--iters {count} -Q 1 -l {post_list}");
            let wrappers = Wrappers::client(&callgrind::whole(LOG));
            environment
                .perftest_stream("ib_write_bw", &flags, &wrappers)
                .map(drop)
        })?;
        report.add_profile(
            &format!("Instructions for each write: {name}"),
            &perftest.profile(),
        );
        for datapath in scale.profiled_datapaths {
            let measure = format!("{datapath}, post list {post_list}");
            let own = cqtrace(1, &format!("--datapath {datapath} --post-list {post_list}"))?;
            report.add_profile(
                &format!("Instructions for each write: {measure}"),
                &own.profile(),
            );
            let figure = Figure::new(measure, Series::counted(own.own_instructions())?);
            report.add(figure.against(
                format!("`{name}`"),
                Series::counted(perftest.own_instructions())?,
            )?);
        }
    }
    for datapath in scale
        .profiled_datapaths
        .iter()
        .filter(|_| scale.profiles_many_connections)
    {
        let measure = format!("{datapath}, 1,024 connections");
        let own = cqtrace(MANY_CONNECTIONS, &format!("--datapath {datapath}"))?;
        report.add_profile(
            &format!("Instructions for each write: {measure}"),
            &own.profile(),
        );
        report.add(Figure::new(
            measure,
            Series::counted(own.own_instructions())?,
        ));
    }
    Ok(())
}
