/**
 * One copy of an event, at one stage of the path.
 *
 * @param origin the place, at the stage before, of the copy that this was made from
 * @param place where this copy is
 * @param millis when it was made
 */
public record Sighting(Event event, String origin, String place, long millis) {
    /** The ids of one key rise in the order in which they were committed. */
    public record Event(long key, long id) {}
}
