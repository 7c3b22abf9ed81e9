# A single run samples nothing.
{}
