//! `weirctl completions`

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use weir_view::output::{self, Format};

use crate::{Cli, Context};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    // Into memory first, since the generator panics on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "weirctl", &mut script);
    let script = String::from_utf8(script)?;
    match context.out.0 {
        Format::Text => output::write(&script).map(drop),
        Format::Json => context.out.show(&serde_json::json!({ "script": script }), Vec::new),
    }
}
