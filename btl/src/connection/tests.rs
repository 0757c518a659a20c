use super::*;

/// One direction of one call: whom it reaches, on which of their calls, and what is on its way.
/// `None` is the end of the stream.
struct Lane {
    to: usize,
    call: Call,
    flying: VecDeque<Option<Vec<u8>>>,
}

/// Two endpoints, and the calls between them.
struct Exchange {
    ends: [Connections; 2],
    /// By the end and call that write to it.
    lanes: BTreeMap<(usize, Call), Lane>,
    /// For each end, its links, each named by the dialling end and that end's call.
    up: [Vec<(usize, Call)>; 2],
    initiator: HashMap<(usize, Call), (usize, Call)>,
    closed: Vec<(usize, Call)>,
    offers: [usize; 2],
    rails: [usize; 2],
    failures: Vec<Failure>,
    notices: Vec<String>,
    now: Instant,
}

fn token(n: u8) -> Token {
    Token([n; 16])
}

impl Exchange {
    fn new() -> Self {
        let end = |n| Connections::new(&Address::new(token(n), format!("rank {n}")), token(100 + n));
        let (lanes, up, initiator, closed, offers, rails, failures, notices) = Default::default();
        Self {
            ends: [end(0), end(1)],
            lanes,
            up,
            initiator,
            closed,
            offers,
            rails,
            failures,
            notices,
            now: Instant::now(),
        }
    }

    fn act(&mut self, me: usize) {
        while let Some(action) = self.ends[me].next_action() {
            self.offers[me] += usize::from(matches!(action, Action::Offer(..)));
            match action {
                Action::Dial(call, _) => {
                    let accepted = self.ends[1 - me].accept(self.now);
                    self.lanes.insert((me, call), Lane { to: 1 - me, call: accepted, flying: VecDeque::new() });
                    self.lanes.insert((1 - me, accepted), Lane { to: me, call, flying: VecDeque::new() });
                    self.initiator.extend([((me, call), (me, call)), ((1 - me, accepted), (me, call))]);
                }
                Action::Say(call, bytes) | Action::Offer(call, _, bytes) => self.write(me, call, Some(bytes)),
                Action::HangUp(call) => {
                    self.closed.push((me, call));
                    self.write(me, call, None);
                }
                Action::Up(call, _, name) => {
                    assert_eq!(name, format!("rank {}", 1 - me));
                    self.up[me].push(self.initiator[&(me, call)]);
                }
                Action::Fail(_, failure) => self.failures.push(failure),
                Action::Rail(..) => self.rails[me] += 1,
                Action::Notice(_, notice) => self.notices.push(notice),
            }
        }
    }

    fn write(&mut self, me: usize, call: Call, message: Option<Vec<u8>>) {
        self.lanes.entry((me, call)).and_modify(|lane| lane.flying.push_back(message));
    }

    /// Delivers one message from a lane picked at random, if any has one.
    fn deliver(&mut self, rng: &mut fastrand::Rng) -> bool {
        for me in 0..2 {
            self.act(me);
        }
        let busy: Vec<_> = self.lanes.values_mut().filter(|lane| !lane.flying.is_empty()).collect();
        let Some(lane) = rng.choice(busy) else { return false };
        match lane.flying.pop_front().unwrap() {
            _ if self.closed.contains(&(lane.to, lane.call)) => {}
            Some(bytes) => self.ends[lane.to].heard(lane.call, &bytes, self.now),
            None => self.ends[lane.to].hung_up(lane.call, self.now),
        }
        true
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        for me in 0..2 {
            self.ends[me].tick(self.now);
            self.act(me);
        }
    }
}

#[test]
fn crossing_dials_end_with_one_link_whatever_the_order() {
    for seed in 0..1000 {
        let mut exchange = Exchange::new();
        let mut rng = fastrand::Rng::with_seed(seed);
        exchange.ends[0].dial(token(1), "rank 1", exchange.now);
        for _ in 0..rng.usize(..5) {
            _ = exchange.deliver(&mut rng);
        }
        exchange.ends[1].dial(token(0), "rank 0", exchange.now);
        while exchange.deliver(&mut rng) {
            exchange.pass(Duration::from_millis(rng.u64(..20)));
        }
        assert_eq!(exchange.up[0].len(), 1, "seed {seed}");
        assert_eq!(exchange.up[0], exchange.up[1], "seed {seed}");
        assert!(exchange.closed.iter().all(|call| exchange.initiator[call] != exchange.up[0][0]), "seed {seed}");
        assert!(exchange.failures.is_empty() && exchange.notices.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_rail_joins_a_link_that_is_up_and_makes_none() {
    let mut exchange = Exchange::new();
    let mut rng = fastrand::Rng::with_seed(0);
    exchange.ends[0].dial_rail(token(1));
    while exchange.deliver(&mut rng) {}
    assert_eq!((exchange.rails, exchange.up[1].len()), ([0, 0], 0));
    exchange.ends[0].dial(token(1), "rank 1", exchange.now);
    while exchange.deliver(&mut rng) {}
    exchange.ends[0].dial_rail(token(1));
    while exchange.deliver(&mut rng) {}
    assert_eq!((exchange.rails, exchange.up[1].len(), exchange.failures.len()), ([1, 1], 1, 0));
}

#[test]
fn a_listener_without_the_token_is_offered_nothing() {
    let mut exchange = Exchange::new();
    let mut rng = fastrand::Rng::with_seed(0);
    exchange.ends[1].token = token(7);
    exchange.ends[0].dial(token(1), "rank 1", exchange.now);
    for _ in 0..ATTEMPTS {
        while exchange.deliver(&mut rng) {}
        exchange.pass(Duration::from_secs(3));
    }
    assert_eq!(exchange.offers, [0, 0]);
    assert!(exchange.failures[0].cause.contains("did not complete the handshake"));
}

#[test]
fn a_caller_without_the_token_is_offered_nothing() {
    let Exchange { ends: [mut listener, _], now, .. } = Exchange::new();
    let hello = Message::Hello { from: token(5).identity(), to: token(0).identity(), nonce: [0; 16], rail: false };
    let call = listener.accept(now);
    listener.heard(call, &hello.to_bytes(), now);
    let Some(Action::Say(_, challenge)) = listener.next_action() else { panic!("no challenge") };
    let Some(Message::Challenge { proof, .. }) = Message::from_bytes(&challenge) else { panic!("no challenge") };
    // The listener's own proof, reflected, is the best that a stranger has.
    listener.heard(call, &Message::Proof { name: String::new(), proof }.to_bytes(), now);
    assert_eq!((listener.next_action(), listener.next_action()), (Some(Action::HangUp(call)), None));
}

#[test]
fn silent_callers_are_bounded_in_number_and_time() {
    let mut exchange = Exchange::new();
    for _ in 0..1000 {
        _ = exchange.ends[0].accept(exchange.now);
    }
    exchange.act(0);
    assert_eq!(exchange.closed.len(), 1000 - MAX_UNAUTHENTICATED);
    exchange.pass(ANSWER_TIME);
    assert_eq!(exchange.closed.len(), 1000);
}

#[test]
fn an_unanswered_dial_is_reported_once_and_still_completes() {
    let mut exchange = Exchange::new();
    let mut rng = fastrand::Rng::with_seed(0);
    exchange.ends[0].dial(token(1), "rank 1", exchange.now);
    for _ in 0..3 {
        exchange.pass(ANSWER_TIME);
    }
    assert!(matches!(&exchange.notices[..], [notice] if notice.starts_with("rank 1 has not answered")));
    for _ in 0..2 {
        while exchange.deliver(&mut rng) {}
        exchange.pass(Duration::from_secs(1));
    }
    assert_eq!((exchange.up[0].len(), exchange.up[1].len()), (1, 1));
}
