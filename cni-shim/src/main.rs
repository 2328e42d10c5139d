//! `weir`, the CNI plugin. It also runs under the names `bandwidth` and `bond`.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use weir::{env::Environment, version::Version};

fn main() -> ExitCode {
    let environment = Environment::of_process();
    let by_hand = std::env::args_os().len() > 1 || io::stdin().is_terminal();
    if by_hand && environment.verb().is_err() {
        let about = format!(
            "weir {}\nA CNI plugin, run by a container runtime. CNI versions: {}",
            env!("CARGO_PKG_VERSION"),
            Version::names().join(", ")
        );
        return print(&about, ExitCode::SUCCESS);
    }
    match weir::verbs::run(&environment, io::stdin().lock()) {
        Ok(None) => ExitCode::SUCCESS,
        Ok(Some(result)) => print(&result, ExitCode::SUCCESS),
        Err(error) => print(&error, ExitCode::FAILURE),
    }
}

fn print(text: &str, code: ExitCode) -> ExitCode {
    writeln!(io::stdout(), "{text}").map_or(ExitCode::FAILURE, |()| code)
}
