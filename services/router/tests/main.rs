mod cluster;
mod fronts;
