//! The allocator against an API server in memory. The tests play the scheduler and the agents.

mod admin;
mod advice;
mod allocation;
mod classes;
mod cost;
mod limitations;
mod messages;
mod mirror;
mod requests;
mod selectors;
mod tenants;
mod timing;
mod trials;
mod world;
