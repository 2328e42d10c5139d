//! Reading YAML, with errors that name the key.

use serde::{Deserialize, de::DeserializeOwned};
use serde_path_to_error::Track;
use serde_saphyr::{DefaultMessageFormatter, Error, MessageFormatter};

use crate::{
    any_case::AnyCase,
    text::{Quoted, without_bom},
};

/// The most keys and values, with each alias counted as what it stands for.
const MAX_NODES: usize = 500_000;
/// The most text, counted in the same way.
const MAX_SCALAR_BYTES: usize = 16 << 20;

/// Text with no keys gives the default.
pub fn read<T: Default + DeserializeOwned>(text: &str) -> Result<T, String> {
    // Thousands of networks may share one anchor, so only the size after expansion is limited.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            enforce_alias_anchor_ratio: false,
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_SCALAR_BYTES,
        },
    };
    let mut track = Track::new();
    let read =
        serde_saphyr::with_deserializer_from_str_with_options(without_bom(text), options, |yaml| {
            Option::<AnyCase<T>>::deserialize(serde_path_to_error::Deserializer::new(
                yaml, &mut track,
            ))
        });
    match read {
        Ok(value) => Ok(value.map(|AnyCase(value)| value).unwrap_or_default()),
        Err(error) => Err(describe(&error, &track.path().to_string())),
    }
}

/// A line is named only where the text is no YAML. Helm writes the file of most users, who never
/// see its lines.
fn describe(error: &Error, path: &str) -> String {
    let problem = match error {
        Error::AliasError { error, .. } => return describe(error, path),
        Error::Budget { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasExpansionLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => {
            return format!(
                "it is too large or too deep; with its aliases written out, the most is \
                 {MAX_NODES} keys and values, {} MiB of text and 64 levels",
                MAX_SCALAR_BYTES >> 20
            );
        }
        Error::MultipleDocuments { .. } => return "it has more than one YAML document".to_owned(),
        Error::ExternalMessage { .. } | Error::UnknownAnchor { .. } | Error::Eof { .. } => {
            return error.to_string();
        }
        Error::DuplicateMappingKey { key: Some(key), .. } => {
            format!("the key {} is there twice", Quoted(key)).into()
        }
        Error::Unexpected { expected: "mapping start", .. } => "it must be keys with values".into(),
        Error::Unexpected { expected: "sequence start", .. } => "it must be a list".into(),
        _ => DefaultMessageFormatter.format_message(error),
    };
    // A key that was not read is written as `?`.
    let path = path.trim_end_matches(['?', '.']);
    // The root has no path, and the readers of uplinks and networks give theirs whole.
    if problem.starts_with(path) {
        return problem.into_owned();
    }
    format!("{path}: {problem}")
}
