import java.io.IOException;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Java's client as a member of a group, driven by member.rs. Its arguments are BOOTSTRAP TOPIC [SETTING=VALUE]... It
 * prints "PARTITION VALUE" for each record, and leaves at the end of its input.
 */
public final class Member {
    public static void main(String[] arguments) throws IOException {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", arguments[0]));
        for (var word : List.of(arguments).subList(2, arguments.length)) {
            var pair = word.split("=", 2);
            settings.put(pair[0], pair[1]);
        }
        var input = new Thread(Member::awaitEndOfInput);
        input.setDaemon(true);
        input.start();
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(arguments[1]), new ConsumerRebalanceListener() {
                @Override
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

                @Override
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                    consumer.commitSync();
                }
            });
            while (input.isAlive()) {
                consumer.poll(Duration.ofMillis(50)).forEach(it -> System.out.println(it.partition() + " " + it.value()));
            }
        }
    }

    private static void awaitEndOfInput() {
        try {
            System.in.readAllBytes();
        } catch (IOException error) {
            error.printStackTrace();
        }
    }
}
