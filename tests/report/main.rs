//! Statistics, exports and `cqtrace report`, on made-up runs whose true figures are known.

mod browser;
mod come_back;
mod command;
mod cores;
mod damage;
mod exports;
mod figures;
mod made_up;
mod page;
mod parquet;
mod perfetto;
mod recipes;
mod screen;
mod selection;
mod thresholds;
mod tools;
mod wording;
