# Whatever the cluster has APIs for.
{}
