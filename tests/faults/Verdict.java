import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.stream.Collectors;

/**
 * How one stage differs from what the writers committed.
 *
 * @param abortedButVisible copies of an event that was rolled back, or made from a record that Kafka aborted
 */
public record Verdict(int lost, int duplicated, int reordered, int abortedButVisible) {
    public static final Verdict CLEAN = new Verdict(0, 0, 0, 0);

    /** {@code stage} is in the order in which a reader gets it, and was made from {@code source}. */
    public static Verdict of(List<Sighting> written, List<Sighting> source, List<Sighting> stage) {
        var committed = written.stream().map(Sighting::event).collect(Collectors.toSet());
        var origins = source.stream().collect(Collectors.toMap(Sighting::place, Sighting::event));
        var seen = new HashSet<Sighting.Event>();
        var highestIds = new HashMap<Long, Long>();
        int duplicated = 0;
        int reordered = 0;
        int abortedButVisible = 0;
        for (var sighting : stage) {
            var event = sighting.event();
            if (!committed.contains(event) || !event.equals(origins.get(sighting.origin()))) {
                abortedButVisible++;
            } else if (!seen.add(event)) {
                duplicated++;
            } else if (highestIds.merge(event.key(), event.id(), Math::max) != event.id()) {
                reordered++;
            }
        }
        return new Verdict(committed.size() - seen.size(), duplicated, reordered, abortedButVisible);
    }

    @Override
    public String toString() {
        return "lost=%d duplicated=%d reordered=%d aborted_but_visible=%d"
                .formatted(lost, duplicated, reordered, abortedButVisible);
    }
}
