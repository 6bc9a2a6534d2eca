import java.util.List;
import java.util.stream.Collectors;

/**
 * How events got through to the end of the path.
 *
 * @param bookedInTime how many arrived within the given time of the first, and so among the faults
 * @param longestStallMillis the longest time between two arrivals
 * @param longestDelayMillis the longest way of one event, which also shows a stall of a single partition
 */
public record Progress(long bookedInTime, long longestStallMillis, long longestDelayMillis) {
    /** A run with less has shown little: a service that stands still loses nothing. */
    private static final int LEAST_EVENTS_PER_SECOND = 5;
    /** Several times the longest fault. Without a limit, a later restart could hide a process that hangs. */
    private static final long LONGEST_WAIT_MILLIS = 60_000;

    public static Progress of(List<Sighting> written, List<Sighting> booked, int seconds) {
        long[] arrivals = booked.stream().mapToLong(Sighting::millis).sorted().toArray();
        long stall = 0;
        for (int at = 1; at < arrivals.length; at++) {
            stall = Math.max(stall, arrivals[at] - arrivals[at - 1]);
        }
        var departures = written.stream().collect(Collectors.toMap(Sighting::event, Sighting::millis));
        long delay = booked.stream()
                .mapToLong(arrival -> arrival.millis() - departures.getOrDefault(arrival.event(), arrival.millis()))
                .max()
                .orElse(0);
        long inTime = booked.stream().filter(arrival -> arrival.millis() - arrivals[0] <= seconds * 1000L).count();
        return new Progress(inTime, stall, delay);
    }

    public boolean isEnoughFor(int seconds) {
        return bookedInTime >= (long) LEAST_EVENTS_PER_SECOND * seconds;
    }

    public boolean showsHang() {
        return Math.max(longestStallMillis, longestDelayMillis) > LONGEST_WAIT_MILLIS;
    }

    @Override
    public String toString() {
        return "booked_among_faults=%d longest_stall=%.1fs longest_delay=%.1fs"
                .formatted(bookedInTime, longestStallMillis / 1000.0, longestDelayMillis / 1000.0);
    }
}
