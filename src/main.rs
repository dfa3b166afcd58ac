fn main() -> std::process::ExitCode {
    cqtrace::main()
}
