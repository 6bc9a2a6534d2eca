mod logs;
mod raw;
