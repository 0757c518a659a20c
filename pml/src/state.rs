//! The state that the protocols share.

use crate::credit::Credits;
use crate::matching::Matching;
use crate::requests::Requests;

pub struct State<C> {
    pub matching: Matching<C>,
    pub requests: Requests<C>,
    pub credits: Credits,
}
