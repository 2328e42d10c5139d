//! Many limited pods. Their addresses are static, since `host-local` itself
//! slows down with every lease.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use anyhow::anyhow;
use weir_tests::prelude::*;

pub const ADDS_AT_ONCE: usize = 32;
const CYCLES_AT_ONCE: usize = 8;
const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 64, 1);
/// The numbers of pods that come and go start here.
const FIRST_VISITOR: usize = 4000;

pub struct Fleet<'a> {
    pub node: &'a Node,
    pub pods: Vec<Pod>,
}

/// Runs `work(thread, job)` for the jobs 0, 1, 2 and so on, while `goes_on` holds.
pub fn in_parallel<T: Send>(
    threads: usize,
    goes_on: impl Fn(usize) -> bool + Sync,
    work: impl Fn(usize, usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let worker = |thread| -> Result<Vec<T>> {
        let jobs = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        jobs.take_while(|job| goes_on(*job)).map(|job| work(thread, job)).collect()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|it| scope.spawn(move || worker(it))).collect();
        let mut results = Vec::new();
        for worker in workers {
            results.extend(worker.join().map_err(|_| anyhow!("a worker panicked"))??);
        }
        Ok(results)
    })
}

/// An address of its own for each `number`.
pub fn static_ipam(number: usize) -> Value {
    let address = Ipv4Addr::from_bits(GATEWAY.to_bits() + 1 + number as u32);
    json!({
        "type": "static",
        "addresses": [{"address": format!("{address}/18"), "gateway": GATEWAY}],
        "routes": [{"dst": "0.0.0.0/0"}],
    })
}

/// A pod that is limited both ways, and its routed network.
fn pod(number: usize) -> Result<(Pod, Conflist)> {
    let pod = Pod::new(&format!("pod-{number}"))?.egress("10G").ingress("10G");
    Ok((pod, Conflist::routed().with(json!({"ipam": static_ipam(number), "onAgentDown": "deny"}))))
}

impl<'a> Fleet<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self { node, pods: Vec::new() }
    }

    pub fn grow_to(&mut self, size: usize) -> Result<()> {
        let have = self.pods.len();
        let add = |_, job| {
            let (mut pod, list) = pod(have + job)?;
            self.node.add(&list, &mut pod)?;
            Ok(pod)
        };
        let added = in_parallel(ADDS_AT_ONCE, |job| have + job < size, add)?;
        self.pods.extend(added);
        Ok(())
    }

    /// Adds and deletes one more pod, and returns how many milliseconds its ADD
    /// took. Visitors that overlap need different numbers.
    pub fn visit(&self, visitor: usize) -> Result<f64> {
        let (mut pod, list) = pod(FIRST_VISITOR + visitor)?;
        let start = std::time::Instant::now();
        self.node.add(&list, &mut pod)?;
        let took = start.elapsed();
        self.node.del(&list, &mut pod)?;
        pod.remove()?;
        Ok(took.as_secs_f64() * 1e3)
    }

    /// Pods come and go while `goes_on` holds for the number that have.
    pub fn churn(&self, goes_on: impl Fn(usize) -> bool + Sync) -> Result<()> {
        in_parallel(CYCLES_AT_ONCE, goes_on, |thread, _| self.visit(thread)).map(drop)
    }
}
