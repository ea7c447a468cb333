//! What each input does.

use std::collections::HashSet;
use std::time::Duration;

use baton_protocol::TenantWeight;
use baton_sched::{JobId, Outcome, Route, Tally, TransferId};
use baton_wire::internal::admin_request::Kind as Admin;
use baton_wire::internal::{Abort, Aborted, AdminReply, Role, event};
use tonic::Status;

use super::Driver;
use super::leg::{Leg, ended};
use super::masks::Guesses;
use super::sessions::Address;
use crate::inbox::{Input, Order, SessionId, Wanted};
use crate::request::Request;

/// Jobs that may wait for their first masks, outside the scheduler's queue.
const MAX_COMPILING: usize = 256;

impl Driver {
    pub(super) fn handle(&mut self, input: Input) {
        let now = self.now();
        let (scheduler, transfers) = (&mut self.parts.scheduler, &mut self.parts.transfers);
        match input {
            Input::Opened(session, reports) => self.sessions.open(session, reports),
            Input::Orders(session, orders, _permit) => {
                orders.into_iter().for_each(|(leg, order)| self.obey(Address { session, leg }, order));
            }
            Input::Closed(session) => self.close_session(session),
            Input::Masked(job, masked) => self.masked(job, masked),
            Input::Decoded(image, tiles) => {
                if let Some(images) = &mut self.parts.images {
                    images.decoded(image, tiles, scheduler);
                }
            }
            Input::Offered { call, wanted, ticket } => {
                let transfer = match wanted {
                    Wanted::Room(offer) => scheduler.offer(offer, now),
                    Wanted::Prefix { names, first_page } => Ok(scheduler.lend(&names, first_page, now)),
                };
                match transfer {
                    Ok(transfer) => transfers.open(transfer, &ticket, call),
                    Err(reason) => _ = call.reply.send(Err(reason.into())),
                }
            }
            Input::Withdrawn(call) => {
                if let Some(transfer) = transfers.of_call(call) {
                    scheduler.withdraw(transfer, "the receiver withdrew its offer");
                }
            }
            Input::Foreign(transfer) => scheduler.mark_foreign(transfer),
            Input::PeerFailed(transfer, reason) => scheduler.fail_import(transfer, reason),
            Input::Transport(baton_transport::TransferEvent::Received { id, result }, _) => {
                let job = transfers.received(TransferId(id), &result);
                if let (Some(leg), Ok(moved)) = (job.and_then(|job| self.legs.get_mut(&job)), &result) {
                    leg.count_received(moved.bytes);
                }
                scheduler.received(
                    TransferId(id),
                    result.map(|moved| moved.pages).map_err(|error| error.to_string()),
                    now,
                );
            }
            Input::Transport(baton_transport::TransferEvent::Sent { id, result }, at) => {
                let job = scheduler.exporter(TransferId(id));
                if let (Some(leg), Ok(moved)) = (job.and_then(|job| self.legs.get_mut(&job)), &result) {
                    leg.count_sent(moved.bytes);
                }
                scheduler.sent(TransferId(id), transfers.sent(TransferId(id), result, at), at - self.born);
            }
            Input::Store(baton_store::StoreEvent::Loaded { id, pages }) => {
                scheduler.received(TransferId(id), Ok(pages), now)
            }
            Input::Store(baton_store::StoreEvent::Saved { id, pages }) => scheduler.saved(TransferId(id), pages),
            Input::Store(baton_store::StoreEvent::Touched { id, missing }) => {
                scheduler.touched(TransferId(id), missing)
            }
            Input::Admin(call, reply) => _ = reply.send(self.administer(call)),
            Input::EngineFailed(reason) => self.failure = Some(reason),
            Input::Drain => self.begin_drain(),
        }
        self.act(None);
    }

    fn obey(&mut self, address: Address, order: Order) {
        match (order, self.sessions.job(address)) {
            (Order::Start(request), None) => {
                if let Err(outcome) =
                    request.map_err(Outcome::Invalid).and_then(|request| self.start(address, *request))
                {
                    self.sessions.tell(address, event::Kind::Ended(ended(&outcome, Tally::default())));
                }
            }
            (Order::Cancel { choice: None }, Some(job)) => self.end(job, Outcome::Cancelled),
            (Order::Cancel { choice: Some(choice) }, Some(job)) => {
                self.parts.scheduler.cancel_choice(job, choice);
                if self.legs.get_mut(&job).is_some_and(|leg| leg.cancel_before_start(choice)) {
                    self.end(job, Outcome::Done);
                }
            }
            // A repeated start, or a cancel that crossed the leg's end.
            (Order::Start(_), Some(_)) | (Order::Cancel { .. }, None) => {}
        }
    }

    fn start(&mut self, address: Address, request: Request) -> Result<(), Outcome> {
        let adapter = request.adapter.as_ref().map(|wanted| {
            let missing =
                || Outcome::Failed(format!("this worker lacks that version of the adapter {:?}", wanted.name));
            self.parts.adapters.find(wanted).ok_or_else(missing)
        });
        let adapter = adapter.transpose()?;
        if request.grammar.is_some() && self.legs.len().saturating_sub(self.parts.scheduler.jobs()) >= MAX_COMPILING {
            return Err(Outcome::Overloaded("too many grammars are being compiled"));
        }
        self.last_job += 1;
        let job = JobId(self.last_job);
        if !self.sessions.bind(address, job) {
            return Ok(());
        }
        let guide = request.grammar.clone().map(|text| self.parts.grammars.guide(request.spec.root, text));
        let leg = self.legs.entry(job).or_insert(Leg::new(address, request, adapter, guide));
        if leg.needs_masks() {
            self.order_masks(job, &mut Guesses::new());
        } else {
            self.schedule(job, self.now());
        }
        Ok(())
    }

    /// Hands a job to the scheduler.
    pub(super) fn schedule(&mut self, job: JobId, now: Duration) {
        let Some(leg) = self.legs.get_mut(&job) else { return };
        self.parts.scheduler.submit(job, leg.start(), now);
        if let Some(images) = &mut self.parts.images {
            images.add(job, &leg.request, &mut self.parts.scheduler);
        }
    }

    /// Ends a job, whether or not the scheduler has it yet.
    pub(super) fn end(&mut self, job: JobId, outcome: Outcome) {
        match self.legs.get(&job) {
            Some(leg) if leg.has_started() => self.parts.scheduler.end(job, outcome),
            _ => self.ended(job, &outcome, Tally::default()),
        }
    }

    pub(super) fn close_session(&mut self, session: SessionId) {
        self.sessions.close(session).into_iter().for_each(|job| self.end(job, Outcome::Cancelled));
        self.act(None);
    }

    fn administer(&mut self, call: Admin) -> Result<AdminReply, Status> {
        let (mut adapter_records, mut aborted) = (Vec::new(), Vec::new());
        match call {
            Admin::FlushCache(_) => {
                self.parts.scheduler.pool().flush();
                self.parts.grammars.forget();
                self.parts.images.iter_mut().for_each(|images| images.forget());
            }
            Admin::SetRole(change) if change.role() == Role::Unspecified => {
                return Err(Status::invalid_argument("a role is prefill, decode or both"));
            }
            Admin::SetRole(change) if change.if_epoch.is_some_and(|epoch| epoch != self.role_epoch) => {
                return Err(Status::failed_precondition("the worker's role has changed since"));
            }
            Admin::SetRole(change) => {
                tracing::info!(from = self.parts.role.name(), to = change.role().name(), "changing role");
                self.parts.role = change.role();
                self.role_epoch += 1;
            }
            Admin::SetCordon(change) => {
                tracing::info!("{}", if change.cordoned { "cordoned" } else { "uncordoned" });
                self.cordoned = change.cordoned;
                self.role_epoch += 1;
            }
            Admin::SetAdapter(record) => self.parts.adapters.set(record, self.parts.engine.as_mut())?,
            Admin::ListAdapterRecords(_) => adapter_records = self.parts.adapters.records(),
            Admin::Abort(abort) => aborted = self.pass_on(&abort),
        }
        self.report();
        Ok(AdminReply { load: Some(self.load()), adapter_records, aborted })
    }

    /// Tells the routers that hold these requests to abort them.
    fn pass_on(&mut self, abort: &Abort) -> Vec<String> {
        let ids: HashSet<&String> = abort.request_ids.iter().collect();
        let (owned_ids, owner) = (HashSet::<_>::from_iter(&abort.owned_ids), TenantWeight::named(&abort.owner, 1.0).id);
        let is_owned = |request: &Request| request.spec.tenant.id == owner && owned_ids.contains(&request.id);
        let mut aborted = Vec::new();
        for leg in self.legs.values().filter(|leg| abort.all || ids.contains(&leg.request.id) || is_owned(&leg.request))
        {
            self.sessions.tell(leg.address, event::Kind::Aborted(Aborted {}));
            if !matches!(leg.request.spec.route, Route::Export(_)) {
                aborted.push(leg.request.id.clone());
            }
        }
        aborted
    }
}
