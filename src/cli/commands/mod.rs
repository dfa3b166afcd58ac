//! One file for each command.

pub mod check;
pub mod compare;
pub mod completions;
pub mod devices;
pub mod mesh;
pub mod perftest;
pub mod report;
pub mod run;
pub mod serve;
pub mod sweep;
pub mod ucmatose;
pub mod udaddy;
pub mod watch;
