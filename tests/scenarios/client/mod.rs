mod bootstrap;
mod topics;
