//! The tag in a departure time.

use weir_dataplane::shaper::tag;

#[test]
fn a_tag_keeps_order_and_delays_nothing() {
    let mut last = 0;
    for nanos in (1 << 40) - 1000..(1 << 40) + 1000 {
        let tagged = tag::add(nanos);
        assert!(tag::is_on(tagged) && !tag::is_on(tag::remove(tagged)));
        assert!(last <= tagged && tagged <= nanos && nanos - tagged <= tag::MAX_SHIFT_NANOS);
        last = tagged;
    }
    assert_eq!(tag::add(tag::UNTIMED), tag::UNTIMED);
}
