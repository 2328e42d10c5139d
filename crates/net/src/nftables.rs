//! The nftables rule that sends a link's ingress to an ifb.
//!
//! What returns from an ifb skips every TC program, TC filter and `netdev` chain. A
//! `netdev` chain of the last priority runs behind all of those, whenever they were
//! attached, so each has seen the packet by then. It also needs no qdisc.

use nix::errno::Errno;
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST},
    sys::protocols::NETLINK_NETFILTER,
};
use weir_dataplane::maps::class;

use crate::{
    Result,
    error::unless,
    link::{IfIndex, Link},
    netlink::{self, Netlink, nested},
    netns::Netns,
};

/// The length of `struct nfgenmsg`.
const HEADER_LEN: usize = 4;
const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
/// The one register that the rule uses.
const REGISTER: [u8; 4] = (libc::NFT_REG_1 as u32).to_be_bytes();

const NFTA_TABLE_NAME: u16 = 1;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_RULE_TABLE: u16 = 1;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_RULE_USERDATA: u16 = 7;

/// Which packets go to the ifb.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Selection {
    All,
    /// Those to which a program has given a priority of [`class::SIDE_QDISC`].
    Shaped,
}

/// A message's type, and its attributes.
type Message = (libc::c_int, Vec<u8>);

/// Makes the table that is named as `ifb` forward from these links and no others, and
/// says whether it had to.
pub fn ensure_forwarding(
    netns: &Netns,
    links: &[&Link],
    ifb: &Link,
    selection: Selection,
) -> Result<bool> {
    let (socket, table) = (open(netns)?, c_string(&ifb.name));
    let wanted = links.iter().map(|link| comment(link, ifb, selection));
    if wanted.eq(comments(&socket, &table)?) {
        return Ok(false);
    }
    let named = nested(&[(NFTA_TABLE_NAME, &table)]);
    // Making a table that exists is no error, and the whole batch takes effect at once.
    let mut batch = Vec::from(
        [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE, libc::NFT_MSG_NEWTABLE]
            .map(|kind| (kind, named.clone())),
    );
    for link in links {
        let chain = c_string(&format!("link{}", link.index));
        let rule = nested(&[
            (NFTA_RULE_TABLE, &table),
            (NFTA_RULE_CHAIN, &chain),
            (NFTA_RULE_EXPRESSIONS, &expressions(ifb.index, selection)),
            (NFTA_RULE_USERDATA, &comment(link, ifb, selection)),
        ]);
        batch.extend([last_chain(&table, &chain, link), (libc::NFT_MSG_NEWRULE, rule)]);
    }
    commit(&socket, "add an nftables rule, which needs the module nft_fwd_netdev", &batch)?;
    Ok(true)
}

/// It is no error if the table is not there, or the kernel has no nftables.
pub fn remove_forwarding(netns: &Netns, ifb_name: &str) -> Result<()> {
    let deletion = (libc::NFT_MSG_DELTABLE, nested(&[(NFTA_TABLE_NAME, &c_string(ifb_name))]));
    let deleted = open(netns).and_then(|it| commit(&it, "delete an nftables table", &[deletion]));
    unless(&[Errno::ENOENT, Errno::EOPNOTSUPP, Errno::EPROTONOSUPPORT], deleted)
}

fn open(netns: &Netns) -> Result<Netlink> {
    netns.run(|| Netlink::open_protocol(NETLINK_NETFILTER))?
}

fn c_string(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

/// All that a rule and its chain depend on, as `nft` stores a comment. From 6.16 on, a
/// chain keeps to a link's name and does not follow a rename.
fn comment(link: &Link, ifb: &Link, selection: Selection) -> Vec<u8> {
    let (name, from, to) = (&link.name, link.index, ifb.index);
    let text = c_string(&format!("{selection:?} from {name} ({from}) to link {to}"));
    [&[0, text.len() as u8], text.as_slice()].concat()
}

fn comments(socket: &Netlink, table: &[u8]) -> Result<Vec<Vec<u8>>> {
    let query = (libc::NFT_MSG_GETRULE, nested(&[(NFTA_RULE_TABLE, table)]));
    let rules = socket.request_bytes("list nftables rules", |it| encode(&query, NLM_F_DUMP, it))?;
    let comment = |rule: &netlink::Body| {
        netlink::attribute(rule.bytes().get(HEADER_LEN..)?, NFTA_RULE_USERDATA).map(<[u8]>::to_vec)
    };
    Ok(rules.iter().map(|rule| comment(rule).unwrap_or_default()).collect())
}

fn last_chain(table: &[u8], chain: &[u8], link: &Link) -> Message {
    const NFTA_HOOK_HOOKNUM: u16 = 1;
    const NFTA_HOOK_PRIORITY: u16 = 2;
    const NFTA_HOOK_DEV: u16 = 3;
    let hook = nested(&[
        (NFTA_HOOK_HOOKNUM, &libc::NF_NETDEV_INGRESS.to_be_bytes()),
        (NFTA_HOOK_PRIORITY, &i32::MAX.to_be_bytes()),
        (NFTA_HOOK_DEV, &c_string(&link.name)),
    ]);
    let attributes = nested(&[
        (NFTA_CHAIN_TABLE, table),
        (NFTA_CHAIN_NAME, chain),
        (NFTA_CHAIN_HOOK, &hook),
        (NFTA_CHAIN_TYPE, b"filter\0"),
    ]);
    (libc::NFT_MSG_NEWCHAIN, attributes)
}

/// As `nft` would write it: `meta priority & 0xffff0000 == SIDE_QDISC fwd to IFB`.
fn expressions(ifb: IfIndex, selection: Selection) -> Vec<u8> {
    // The attributes of each of these expressions are numbered from 1.
    let expression = |name, values: &[&[u8]]| {
        let data: Vec<_> = (1..).zip(values.iter().copied()).collect();
        nested(&[(1, &nested(&[(1, &c_string(name)), (2, &nested(&data))]))])
    };
    let value = |number: u32| nested(&[(1, &number.to_ne_bytes())]);
    let mut list = Vec::new();
    if selection == Selection::Shaped {
        let (len, mask, xor) = (4u32.to_be_bytes(), value(0xffff_0000), value(0));
        let equals = libc::NFT_CMP_EQ.to_be_bytes();
        list.extend(expression("meta", &[&REGISTER, &libc::NFT_META_PRIORITY.to_be_bytes()]));
        list.extend(expression("bitwise", &[&REGISTER, &REGISTER, &len, &mask, &xor]));
        list.extend(expression("cmp", &[&REGISTER, &equals, &value(class::SIDE_QDISC)]));
    }
    list.extend(expression("immediate", &[&REGISTER, &value(ifb.0)]));
    list.extend(expression("fwd", &[&REGISTER]));
    list
}

/// Only the last message asks for an answer, so any error comes ahead of it.
fn commit(socket: &Netlink, action: &str, messages: &[Message]) -> Result<()> {
    let batch = |sequence| {
        let [high, low] = SUBSYSTEM.to_be_bytes();
        let mark = |kind: libc::c_int| frame(kind as u16, 0, sequence, &[0, 0, high, low]);
        let mut bytes = mark(libc::NFNL_MSG_BATCH_BEGIN);
        for (index, message) in messages.iter().enumerate() {
            let create = if message.0 == libc::NFT_MSG_DELTABLE { 0 } else { NLM_F_CREATE };
            let ack = if index + 1 == messages.len() { NLM_F_ACK } else { 0 };
            bytes.extend(encode(message, create | ack, sequence));
        }
        bytes.extend(mark(libc::NFNL_MSG_BATCH_END));
        bytes
    };
    socket.request_bytes(action, batch).map(drop)
}

fn encode((kind, attributes): &Message, flags: u16, sequence: u32) -> Vec<u8> {
    let body = [&[libc::NFPROTO_NETDEV as u8, 0, 0, 0], attributes.as_slice()].concat();
    frame(SUBSYSTEM << 8 | *kind as u16, flags, sequence, &body)
}

/// `body` behind a `struct nlmsghdr`.
fn frame(kind: u16, flags: u16, sequence: u32, body: &[u8]) -> Vec<u8> {
    let len = (size_of::<libc::nlmsghdr>() + body.len()) as u32;
    let (kind, flags) = (kind.to_ne_bytes(), (flags | NLM_F_REQUEST).to_ne_bytes());
    [&len.to_ne_bytes()[..], &kind, &flags, &sequence.to_ne_bytes(), &[0; 4], body].concat()
}
