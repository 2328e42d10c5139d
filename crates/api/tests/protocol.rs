//! Requests, as the agent reads them from its socket.

use proptest::{prelude::*, test_runner::RngSeed};
use weir_api::{
    names::{AttachmentId, PodName},
    protocol::{Envelope, MAX_REQUEST_BYTES, RefusalKind, Request, Target, VERSION},
    rate::{Limit, PerDirection, Rate},
};

fn requests() -> impl Strategy<Value = Request> {
    let pod =
        || ("(?s).{0,20}", "(?s).{0,20}").prop_map(|(namespace, name)| PodName { namespace, name });
    let set = |(pod, bits)| {
        let egress = Some(Limit::Limited(Rate::clamped(bits).into()));
        let limits = PerDirection { ingress: Some(Limit::Unlimited), egress };
        Request::Set { target: Target { pod, interface: None }, limits }
    };
    let interfaces =
        |(pod, annotation)| Request::Interfaces { pod: Some(pod), pod_uid: None, annotation };
    prop_oneof![
        any::<[u8; 16]>().prop_map(|id| Request::Apply { id: AttachmentId(id) }),
        any::<bool>().prop_map(|on| Request::Bypass { on }),
        (pod(), any::<u32>()).prop_map(|(pod, seconds)| {
            let (target, (limits, share)) = (Target { pod, interface: None }, Default::default());
            Request::SetFor { target, limits, share, seconds }
        }),
        (pod(), 0..Rate::MAX.bits_per_second()).prop_map(set),
        (pod(), prop::option::of("(?s).{0,200}")).prop_map(interfaces),
    ]
}

fn line(version: u32, request: &Request) -> Vec<u8> {
    serde_json::to_vec(&Envelope { version, request: request.clone() }).unwrap()
}

#[test]
fn size_depth_and_version_are_checked() {
    let refusal = |line: &[u8]| Envelope::parse(line).unwrap_err().message;
    let mut padded = line(VERSION, &Request::Status);
    padded.resize(MAX_REQUEST_BYTES as usize, b' ');
    assert_eq!(Envelope::parse(&padded), Ok(Request::Status));
    padded.push(b' ');
    assert!(refusal(&padded).contains("longer than"));

    let [open, close] = ["[", "]"].map(|bracket| bracket.repeat(200_000));
    let deep = format!(r#"{{"version":1,"op":"status","x":{open}{close}}}"#);
    assert!(refusal(deep.as_bytes()).contains("recursion limit"));
    assert!(refusal(&line(2, &Request::Status)).contains("version 2 is unknown"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_request_is_one_line_that_reads_back_only_whole(request in requests(), cut in any::<usize>()) {
        let line = line(VERSION, &request);
        prop_assert!(!line.contains(&b'\n'));
        prop_assert!(Envelope::parse(&line[..cut % line.len()]).is_err());
        prop_assert_eq!(Envelope::parse(&line), Ok(request));
    }

    #[test]
    fn a_garbled_request_gets_a_short_printable_error(
        request in requests(),
        at in any::<usize>(),
        noise in r#"(\\u001b|\\n|[a-z0-9"{}\[\],:\x1b]){1,40}"#,
    ) {
        let mut line = line(VERSION, &request);
        let at = at % line.len();
        line.splice(at..at, noise.bytes());
        if let Err(refusal) = Envelope::parse(&line) {
            prop_assert_eq!(refusal.kind, RefusalKind::Invalid);
            prop_assert!(refusal.message.len() < 500 && !refusal.message.contains(char::is_control));
        }
    }
}
